# From the checkout:
#   docker build -f launch/Dockerfile -t tidxflow .
#   docker run --gpus all -v "$PWD/runs:/runs" tidxflow --config=tis --workdir=/runs/tis
# --build-arg EXTRA=tpu builds it for TPUs. To run it with no accelerator: -e EXPECT=cpu.
FROM python:3.11-slim
ARG EXTRA=cuda
WORKDIR /opt/tidxflow
COPY requirements.txt ./
RUN pip install --no-cache-dir --no-deps -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY tidxflow tidxflow
RUN pip install --no-cache-dir -c requirements.txt ".[${EXTRA}]"
ENV TIDXFLOW_CACHE_DIR=/runs/.cache XLA_PYTHON_CLIENT_MEM_FRACTION=0.9
WORKDIR /runs
ENV EXTRA=${EXTRA}
ENTRYPOINT ["bash", "-c", "tidxflow doctor --expect=${EXPECT:-${EXTRA/cuda/gpu}} --only=devices >&2 && exec tidxflow \"$@\"", "-"]
