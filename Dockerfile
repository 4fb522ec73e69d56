# Any base with Python 3.11 to 3.13 and its venv module will do.
ARG BASE_IMAGE=python:3.13.14-slim-trixie
# The root is read-only at run time, so each start would compile whatever has no bytecode by then.
# It is checked by hash, because builders change the times of files.
ARG COMPILE="python3 -m compileall -q -f --invalidation-mode checked-hash"

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY release/requirements.lock build.lock
RUN python3 -m venv /tools && /tools/bin/pip install --require-hashes -r build.lock
COPY requirements.lock .
RUN python3 -m venv --without-pip /opt/endpointsync \
    && /tools/bin/pip --python /opt/endpointsync/bin/python install --no-compile --require-hashes \
    -r requirements.lock
COPY . .
ARG COMMIT
RUN ENDPOINTSYNC_COMMIT=$COMMIT /tools/bin/hatchling build -t wheel \
    && /tools/bin/pip --python /opt/endpointsync/bin/python install --no-compile --no-deps dist/*.whl
# We use only the Kubernetes client's configuration. Its generated classes, its asynchronous copy
# and what only they need are never loaded.
ARG COMPILE
RUN cd /opt/endpointsync/lib/python*/site-packages \
    && rm -r kubernetes/aio kubernetes/client/api kubernetes/client/models/*_*[a-z0-9].py \
    aiohttp_retry* tzdata* \
    && find . \( -name '*.c' -o -name '*.pyx' -o -name '*.pxd' -o -name '*.pyi' \) -delete \
    && $COMPILE . \
    && /opt/endpointsync/bin/python -I -c "import kubernetes.config, endpointsync.commands.run"

FROM ${BASE_IMAGE}
# The slim images have no bytecode for the standard library.
ARG COMPILE
RUN $COMPILE -x '/(tests?|site-packages|idlelib|tkinter|turtledemo|pydoc_data|lib2to3|unittest)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/endpointsync /opt/endpointsync
ENV PATH=/opt/endpointsync/bin:$PATH PYTHONDONTWRITEBYTECODE=1
# The kernel drops a signal to a container's first process until that has a handler, but keeps one
# that is blocked. So the interpreter starts with SIGTERM blocked, where `env` can do that.
RUN if env -S '--block-signal=TERM true'; then \
    sed -i '1s|^#!|#!/usr/bin/env -S --block-signal=TERM |' /opt/endpointsync/bin/endpointsync; fi
ARG COMMIT
LABEL org.opencontainers.image.title=endpointsync \
    org.opencontainers.image.version=0.4.0 \
    org.opencontainers.image.revision=${COMMIT:-unknown} \
    org.opencontainers.image.licenses=Apache-2.0
# The controller's user and group.
USER 101:82
ENTRYPOINT ["endpointsync"]
CMD ["run"]
