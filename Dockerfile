# docker build --target gateway -t kvgate .      the gateway alone, to attach to engines
# docker build --target gpu -t kvgate-gpu .      with vLLM and LMCache, to launch them

FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY engines engines
COPY gateway gateway
COPY loadtests loadtests
RUN python -m venv /opt/kvgate
RUN /opt/kvgate/bin/pip install --no-cache-dir .

FROM build AS build-gpu
RUN /opt/kvgate/bin/pip install --no-cache-dir ".[vllm]"

FROM python:3.12-slim AS base
RUN useradd --uid 10001 --create-home kvgate
ENV PATH=/opt/kvgate/bin:$PATH KVGATE_HOST=0.0.0.0
EXPOSE 8000
# With TLS or another port, override this health check.
HEALTHCHECK --start-period=20m CMD ["python", "-c", "from urllib.request import *; build_opener(ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
WORKDIR /home/kvgate
ENTRYPOINT ["kvgate"]
CMD ["serve"]

FROM base AS gpu
# Triton needs a compiler at run time, to build a launcher for each kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY --from=build-gpu /opt/kvgate /opt/kvgate
# FlashInfer's sampler would need nvcc, which this image does not include.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility VLLM_USE_FLASHINFER_SAMPLER=0
USER 10001
RUN mkdir -p /home/kvgate/.cache /home/kvgate/.local/share

FROM base AS gateway
COPY --from=build /opt/kvgate /opt/kvgate
USER 10001
