# From the repository's root:
#   docker build -f docker/Dockerfile -t boxloop .
#   docker build -f docker/Dockerfile -t boxloop:cuda --build-arg TORCH=cuda .
FROM python:3.14-slim

ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
# PyPI's PyTorch brings the CUDA libraries, so a GPU needs only the host's driver. Versions come from pyproject.toml.
# hadolint ignore=DL3013
RUN if [ "$TORCH" = cpu ]; then pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu; fi

COPY pyproject.toml README.md LICENSE /source/
COPY backend /source/backend
COPY model /source/model
# hadolint ignore=DL3013
RUN pip install /source \
    && useradd --uid 10001 --create-home boxloop \
    && install -d -m 700 -o boxloop /data

USER 10001
ENV MODEL_DIR=/data/boxloop HF_HOME=/data/weights TORCH_HOME=/data/weights
VOLUME /data
WORKDIR /data
EXPOSE 9090
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9090/health', timeout=5)"]
ENTRYPOINT ["boxloop"]
CMD ["serve", "--host", "0.0.0.0"]
