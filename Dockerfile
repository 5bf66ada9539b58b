FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/tdml/bin:$PATH
RUN python -m venv /opt/tdml \
    && useradd --uid 10001 --create-home tdml \
    && install -d -o tdml -g tdml -m 0700 /data
WORKDIR /opt/tdml/source

# PyPI's Linux wheel brings gigabytes of CUDA. For a GPU, name PyPI or one of PyTorch's CUDA indexes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt .
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

# Dependencies come before the source, so that an edit rebuilds in seconds.
COPY pyproject.toml .
RUN python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
        extras = (p["optional-dependencies"][name] for name in ("s3", "privacy", "fast")); \
        print(*sum(extras, p["dependencies"]), sep="\n")' >requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt

COPY . .
RUN pip install --no-deps .

USER 10001
WORKDIR /data
ENV TDML_HOME=/data TDML_PRIVACY_FOLDER=/data/privacy TDML_METRICS=0.0.0.0:9100
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m \
    CMD ["python", "-S", "/opt/tdml/source/docker/health.py", "9100"]
ENTRYPOINT ["tdml-node"]
CMD ["--help"]
