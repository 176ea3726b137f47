# The SageMaker training image. Push it to a repository named ferrostep; see docs/jobs.md.
FROM rust:1-slim-bookworm AS rust

FROM python:3.12-bookworm AS build
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
# torch is for several hosts, arrow for Parquet and Arrow files, plot for TensorBoard output.
ARG EXTRAS=torch,arrow,plot
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/ferrostep-*.whl)[$EXTRAS]"
ENV PYTHONUNBUFFERED=1
# With no shell in between, SageMaker's SIGTERM reaches the trainer.
ENTRYPOINT ["python", "-m", "ferrostep.jobs.trainer"]
CMD ["train"]
