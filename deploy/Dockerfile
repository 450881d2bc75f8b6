# From the repository's root: docker build -f deploy/Dockerfile -t tokenloom .
FROM python:3.12-slim-bookworm

# Triton compiles a small launcher at run time, so the image keeps a C compiler. CUDA comes with PyTorch's wheels.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/tokenloom/
COPY src /opt/tokenloom/src
RUN pip install --no-cache-dir -c /opt/tokenloom/constraints.txt /opt/tokenloom \
    && useradd --create-home --uid 1000 tokenloom \
    && install -d -o tokenloom /cache

USER 1000
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["tokenloom", "serve", "--host", "0.0.0.0"]
