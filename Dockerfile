# docker build --target gateway|worker-cpu|worker-cuda .

FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --create-home latentgate \
    && install -d -o latentgate /cache /cache/models /cache/kernels
ENV PATH=/opt/latentgate/bin:$PATH \
    HF_HOME=/cache/models \
    HF_HUB_DISABLE_PROGRESS_BARS=1 \
    XDG_CACHE_HOME=/cache/kernels \
    LATENTGATE_HOST=0.0.0.0 \
    LATENTGATE_METRICS_PORT=9090
EXPOSE 9090
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/ready')"]
ENTRYPOINT ["latentgate"]

# Libraries are installed before the source is copied, so that an edit does not fetch them again.
FROM base AS build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
RUN python -m venv /opt/latentgate
COPY pyproject.toml constraints.txt deploy/requirements.py ./

FROM build AS wheel
COPY README.md LICENSE ./
COPY service service
COPY models models
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM build AS gateway-libraries
RUN python requirements.py gateway > wanted.txt && pip install -r wanted.txt

FROM build AS worker-libraries
# The default torch brings several GB of CUDA 13. PyTorch's own indexes have its other builds.
ARG TORCH_INDEX
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} -c constraints.txt torch
RUN python requirements.py worker > wanted.txt && pip install -c constraints.txt -r wanted.txt

FROM base AS gateway
COPY --from=gateway-libraries /opt/latentgate /opt/latentgate
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*.whl
USER 10001
EXPOSE 8000
CMD ["gateway"]

FROM base AS worker-cuda
# torch brings CUDA's libraries and Triton, which compiles its launchers with gcc as it runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=worker-libraries /opt/latentgate /opt/latentgate
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*.whl
# With `cuda` and not `auto`, a container that was given no GPU fails and does not crawl.
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV LATENTGATE_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TORCHINDUCTOR_CACHE_DIR=/cache/kernels/inductor \
    TRITON_CACHE_DIR=/cache/kernels/triton
USER 10001
CMD ["worker"]

FROM base AS worker-cpu
COPY --from=worker-libraries /opt/latentgate /opt/latentgate
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*.whl
USER 10001
CMD ["worker"]
