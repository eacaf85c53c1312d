# Build from the repository's root: docker build -f deploy/Dockerfile -t covidnets .
# Not every release's TensorRT is on PyPI: tests/deploy/test_image.py checks that all parts exist.
FROM nvcr.io/nvidia/tritonserver:26.03-py3

# tini reaps the backend processes that a crashed Triton leaves.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
# A plan loads only in the TensorRT version that built it, so the builder must be the image's.
RUN python3.12 -m venv /opt/covidnets \
    && /opt/covidnets/bin/pip install --no-cache-dir -c /src/constraints.txt \
        "/src[server,listen,train]" tensorrt-cu13==10.16.0.72 \
    && rm -rf /src \
    && useradd --uid 10001 --create-home covidnets \
    && install -d -o covidnets /var/cache/covidnets /results

# Engines depend on the GPU, so the first start builds them into the cache.
ENV PATH=/opt/covidnets/bin:$PATH \
    TRITON_CACHE_DIR=/var/cache/covidnets/kernels \
    XDG_CACHE_HOME=/var/cache/covidnets \
    COVIDNETS_REPOSITORY=/var/cache/covidnets/model_repository
VOLUME /var/cache/covidnets
USER 10001
WORKDIR /var/cache/covidnets
EXPOSE 8000 8001 8002
HEALTHCHECK --start-period=15m --interval=10s \
    CMD ["curl", "-fs", "http://127.0.0.1:8000/v2/models/covidnets/ready"]

# NVIDIA's entry point checks the driver, and then runs its arguments.
ENTRYPOINT ["tini", "--", "/opt/nvidia/nvidia_entrypoint.sh", "covidnets"]
CMD ["serve", "--host", "0.0.0.0"]
