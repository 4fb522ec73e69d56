# Any base with Python 3.11 to 3.13 and its venv module will do.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
RUN python3 -m venv /tools && python3 -m venv --without-pip /opt/endpointsync
COPY requirements.lock .
RUN /tools/bin/pip --python /opt/endpointsync/bin/python install --no-compile --require-hashes \
    -r requirements.lock
COPY pyproject.toml README.md LICENSE ./
COPY lua lua
COPY endpointsync endpointsync
RUN /tools/bin/pip --python /opt/endpointsync/bin/python install --no-deps .
# We use only the Kubernetes client's configuration, so its second, asynchronous copy goes. The root
# is read-only at run time, so bytecode is written now, for just the modules that we import.
RUN rm -r /opt/endpointsync/lib/python*/site-packages/kubernetes/aio \
    && /opt/endpointsync/bin/python -I -c \
    "import endpointsync.commands.run, kubernetes.config, anyio._backends._asyncio"

FROM ${BASE_IMAGE}
COPY --from=build /opt/endpointsync /opt/endpointsync
ENV PATH=/opt/endpointsync/bin:$PATH PYTHONDONTWRITEBYTECODE=1
# The controller's user and group.
USER 101:82
ENTRYPOINT ["endpointsync"]
CMD ["run"]
