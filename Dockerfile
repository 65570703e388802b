# docker build --target cpu -t minivllm .     or --target cuda; see docs/install.md
FROM python:3.12-slim AS base
RUN useradd --create-home --uid 1000 minivllm && install -d -o minivllm /data
ENV HF_HOME=/data/huggingface MINIVLLM_STATE_DIR=/data/minivllm TRITON_CACHE_DIR=/data/triton \
    MINIVLLM_HOST=0.0.0.0 PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/constraints.txt
COPY constraints.txt /
VOLUME /data
EXPOSE 3000
ENTRYPOINT ["minivllm"]
CMD ["serve"]

FROM base AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY minivllm /source/minivllm
RUN pip wheel --no-deps --wheel-dir /wheel /source

# torch's wheel brings the CUDA libraries. Triton builds its launcher with a C compiler.
FROM base AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install torch triton
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER minivllm

FROM base AS cpu
RUN pip install uv \
    && uv pip install --system --no-cache --no-deps --torch-backend cpu -c /constraints.txt torch \
    && pip uninstall -y uv
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER minivllm
