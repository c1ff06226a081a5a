"""The code behind commands such as `kvgate batch` and `kvgate doctor`."""
