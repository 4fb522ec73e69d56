# Any base with Python 3.11 to 3.13 and its venv module will do.
ARG BASE_IMAGE=python:3.13-slim
# The root is read-only at run time, so each start would compile whatever has no bytecode by then.
# It is checked by hash, because builders change the times of files.
ARG COMPILE="python3 -m compileall -q -f --invalidation-mode checked-hash"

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
# We use only the Kubernetes client's configuration, so its second, asynchronous copy goes. Of its
# hundreds of generated classes, only those that the configuration imports get bytecode.
ARG COMPILE
RUN rm -r /opt/endpointsync/lib/python*/site-packages/kubernetes/aio \
    && $COMPILE -x '/kubernetes/client/(api|models)/' /opt/endpointsync/lib \
    && /opt/endpointsync/bin/python -I -B -c "import sys, kubernetes.config; \
    print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('kubernetes.')), sep='\n')" \
    >imported && $COMPILE -i imported

FROM ${BASE_IMAGE}
# The slim images have no bytecode for the standard library.
ARG COMPILE
RUN $COMPILE -x '/(tests?|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/endpointsync /opt/endpointsync
ENV PATH=/opt/endpointsync/bin:$PATH PYTHONDONTWRITEBYTECODE=1
# The kernel drops a signal to a container's first process until that has a handler, but keeps one
# that is blocked. So the interpreter starts with SIGTERM blocked, where `env` can do that.
RUN if env -S '--block-signal=TERM true'; then \
    sed -i '1s|^#!|#!/usr/bin/env -S --block-signal=TERM |' /opt/endpointsync/bin/endpointsync; fi
# The controller's user and group.
USER 101:82
ENTRYPOINT ["endpointsync"]
CMD ["run"]
