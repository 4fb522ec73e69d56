"""An API server that passes the real one's answers on, except where a test scripts a fault that
the real one cannot be made to show."""

import contextlib
import http.client
import http.server
import socket
import ssl
import subprocess
import threading
import time
from urllib.parse import parse_qsl, urlsplit


def make_certificate(directory, name, subject="IP:127.0.0.1", old_style=False):
    """Returns a CA's certificate and a file with a server key and certificate that it signed."""
    ca, server = directory / f"{name}-ca", directory / f"{name}-server"
    identifiers = "subjectKeyIdentifier=none\nauthorityKeyIdentifier=none\n" * old_style
    for stem, extensions, signer in (
        (ca, "basicConstraints=critical,CA:true\nkeyUsage=keyCertSign\n", f"-key {ca}.key"),
        (server, f"subjectAltName={subject}\n", f"-CA {ca}.crt -CAkey {ca}.key"),
    ):
        stem.with_suffix(".ext").write_text(extensions + identifiers)
        for command in (
            f"req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={stem.name}"
            f" -keyout {stem}.key -out {stem}.csr",
            f"x509 -req -in {stem}.csr -extfile {stem}.ext {signer} -out {stem}.crt",
        ):
            subprocess.run(["openssl", *command.split()], check=True, capture_output=True)
    both = server.with_suffix(".pem")
    both.write_text(server.with_suffix(".key").read_text() + server.with_suffix(".crt").read_text())
    return ca.with_suffix(".crt"), both


class Exchange(http.server.BaseHTTPRequestHandler):
    """One request. Without a length or chunking, the end of the connection ends the body."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.resource, self.query = url.path.rpartition("/")[2], dict(parse_qsl(url.query))
        self.is_watch, self.at = "watch" in self.query, time.monotonic()
        self.is_freshness_check = "endpointsync-probe" in url.query
        self.is_list = not self.is_watch and "Selector" not in url.query
        if "Upgrade" in self.headers:  # as some proxies do, and so the watches can be edited
            self.server.upgrades_refused += 1
            self.refuse(400)
            return
        self.server.requests.append(self)
        self._cuts = self.server.cuts
        with contextlib.suppress(OSError):
            if not self.server.script(self):
                self.forward()

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def refuse(self, status, **headers):
        self.begin(status, **headers)
        self.wfile.write(b'{"kind":"Status","message":"scripted"}')
        return True

    def forward(self, edit=None):
        """`edit` gives the pieces to send for each line of the real answer."""
        with contextlib.closing(self.server.cluster.connect()) as connection:
            token = self.headers.get("Authorization", "")
            connection.request("GET", self.path, headers={"Authorization": token})
            upstream, response = connection.sock, connection.getresponse()
            self.begin(response.status)
            if self.is_watch:
                self.server.watches.append(upstream)
                if self._cuts != self.server.cuts:  # it was still opening then
                    return True
            with contextlib.suppress(http.client.HTTPException):
                for line in response:
                    chosen = self.server.edits.get(self.resource) if self.is_watch else edit
                    for piece in chosen(line) if chosen else [line]:
                        self.wfile.write(piece)
        return True


class Tamper(http.server.ThreadingHTTPServer):
    """`script(exchange)` returns true if it has answered the request itself."""

    def __init__(self, cluster, certificate, host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), Exchange)
        self.cluster, self.certificate, self.requests = cluster, certificate, []
        self.url = f"https://127.0.0.1:{self.server_address[1]}"
        self.script = lambda exchange: False
        self.edits, self.watches, self.upgrades_refused, self.cuts = {}, [], 0, 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.cut_watches()
        self.server_close()

    def finish_request(self, request, address):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate)
        with contextlib.suppress(OSError), context.wrap_socket(request, True) as secured:
            Exchange(secured, address, self)

    def edit_watch(self, edit, resource="endpointslices"):
        """`edit` gives the pieces to send for each event from now on."""
        self.edits[resource] = edit

    def cut_watches(self):
        """Ends those that are open or opening, so that the script gets to see the next."""
        self.cuts += 1
        while self.watches:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.watches.pop(), socket.SHUT_RDWR)
