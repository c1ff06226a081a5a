# MinIO as conda-forge builds it, which is the server that kvgate's tests run against.
FROM mambaorg/micromamba:2.3.2
RUN micromamba install --yes --name base --channel conda-forge minio-server && micromamba clean --all --yes
USER root
RUN install -d -o mambauser /data /data/kv-cache
USER mambauser
CMD ["minio", "server", "/data"]
