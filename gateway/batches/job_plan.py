"""What a gateway tells the process that runs a batch, and how that process says why it exited."""

import msgspec

# The batch can go on once the data folder or the gateway works again.
EXIT_TEMPORARY = 75


class JobPlan(msgspec.Struct):
    batch_id: str
    data_folder: str
    socket: str
    concurrency: int
    max_key_storage: int
