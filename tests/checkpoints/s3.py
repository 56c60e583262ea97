"""moto's S3 server on loopback, with a switch in front of it for what a network does."""

import contextlib
import logging
import os
import sys
import threading

SECRET = "madeUp7Secret9ForTests2Only"


class Server:
    """``before`` sees each request's method and path, and may hold it up or return a status to refuse it with."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self.before = None
        self.port = 0
        self.start()

    def __call__(self, request, respond):
        if self.before and (status := self.before(request["REQUEST_METHOD"], request["PATH_INFO"])):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>InvalidAccessKeyId</Code><Message>Not {SECRET}</Message></Error>".encode()]
        return self._moto(request, respond)

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        """Close the port. The buckets stay."""
        self._server.shutdown()
        self._server.server_close()


def environment(port):
    """All that a client may know: the server's address, made-up keys, and not to look for others."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "madeUp1KeyId",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


def confine(variables):
    """Have this process's clients go to the server and nowhere else, whatever its environment was."""
    for name in [name for name in os.environ if name.upper().startswith(("AWS_", "FSSPEC_", "NO_PROXY"))]:
        del os.environ[name]
    os.environ.update(variables)
    if "fsspec" in sys.modules:
        sys.modules["fsspec"].config.conf.pop("s3", None)


@contextlib.contextmanager
def serving():
    """Yield a server that has a bucket named ``bucket``, with this process confined to it."""
    before = dict(os.environ)
    try:
        confine(environment(1))  # moto makes clients of its own.
        server = Server()
        confine(environment(server.port))
        import s3fs

        server.client = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        server.client.mkdir("bucket")
        yield server
        server.stop()
    finally:
        os.environ.clear()
        os.environ.update(before)
