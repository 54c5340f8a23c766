"""Starts the server."""

import argparse
import signal
import sys
import threading
from pathlib import Path

# Python was given this folder, so it does not know the package around it.
sys.path[0] = str(Path(__file__).resolve().parent.parent)

from postern_interpreter.contexts import Contexts  # noqa: E402
from postern_interpreter.routes import Server  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs code for the E2B SDKs and `run-code`.")
    parser.add_argument("--listen", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=49999)
    parser.add_argument("--peer", default="127.0.0.1", help="the only address that is served")
    parser.add_argument("--environment", type=Path, help="JSON with the sandbox's variables")
    parser.add_argument("--ready", type=Path, help="a file to make once Python is warm")
    options = parser.parse_args()

    # A handler, unlike an inherited SIG_IGN, leaves kernels able to be interrupted.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(128 + signal.SIGINT))
    contexts = Contexts(options.environment)
    server = Server((options.listen, options.port), options.peer, contexts)
    serving = threading.Thread(target=server.serve_forever, args=[None], daemon=True)
    serving.start()
    print(f"The interpreter listens on port {server.server_port}", flush=True)
    try:
        contexts.default("python").warm_up()
    except OSError as error:
        # Calls still get an answer, which tells them this.
        print(f"Python did not start: {error}", file=sys.stderr, flush=True)
    else:
        if options.ready:
            options.ready.touch()
    serving.join()


main()
