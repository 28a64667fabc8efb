# This file has not been built or run.
#   docker build -t vlserve .
#   docker run -p 8000:8000 -v vlserve:/data -e VLSERVE_API_KEY=... vlserve [MODEL] [FLAGS]
# On a GPU, add `--gpus all`. FlashInfer builds its kernels with nvcc, so it is installed only on a
# base that has it: `--build-arg BASE=nvidia/cuda:13.0.0-devel-ubuntu24.04`.
ARG BASE=ubuntu:24.04
FROM $BASE
# Its build for CUDA brings the Triton that it goes with.
ARG TORCH=torch==2.13.0

# The CPU kernels are compiled at install time. Triton needs a compiler and Python.h at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/vlserve
ENV PATH=/opt/vlserve/bin:$PATH
COPY pyproject.toml setup.py MANIFEST.in README.md /src/
COPY vlserve /src/vlserve
COPY replay /src/replay
RUN pip install --no-cache-dir "$TORCH" /src
# Volumes that exist belong to user 1000, a number that Ubuntu gives to a user of its own.
RUN useradd --create-home --non-unique --uid 1000 vlserve && install -d -o vlserve /data
RUN ! command -v nvcc || pip install --no-cache-dir "$TORCH" "/src[cuda]" \
    || echo "FlashInfer does not install here, so Triton's attention will serve."

USER vlserve
ENV HOME=/home/vlserve
ENV HF_HOME=/data/models VLSERVE_DATA_DIR=/data/state VLSERVE_HOST=0.0.0.0
# Compiled kernels outlive the container.
ENV TRITON_HOME=/data FLASHINFER_WORKSPACE_BASE=/data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["vlserve", "serve"]
