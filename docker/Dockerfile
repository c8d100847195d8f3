# docker build --file docker/Dockerfile --tag robust-attention .
# CUDA and cuDNN come in torch's wheels, at the versions that torch was built with. The host gives only the driver.
FROM debian:12.11-slim

# Triton and torch.compile build code at run time, and OpenCV links libGL and glib.
# Debian drops a package's old versions from its mirrors, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates g++ git libgl1 libglib2.0-0 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH \
    DATA_ROOT=/data \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The dependencies have a layer of their own, so a change of the code does not install them again.
# CUDA=12 takes torch's CUDA 12.6 build, for drivers before 580 and GPUs before sm_75.
ARG CUDA=13
COPY docker/requirements.txt docker/install_requirements.sh /opt/robust-attention/docker/
RUN python3 -m venv /opt/venv \
    && bash /opt/robust-attention/docker/install_requirements.sh "$CUDA"

COPY pyproject.toml README.md LICENSE /opt/robust-attention/
COPY conf /opt/robust-attention/conf
COPY slurm /opt/robust-attention/slurm
COPY src /opt/robust-attention/src
RUN pip install --no-cache-dir --no-deps /opt/robust-attention \
    && pip check \
    && useradd --create-home --uid 1000 researcher \
    && install --directory --owner researcher /work

# Under `--user` the id has no name and no home, and torch and the caches want both.
ENV USER=researcher HOME=/work
USER 1000
WORKDIR /work
CMD ["robust-attention", "--help"]
