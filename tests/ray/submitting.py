"""A script that calls `ray job submit`, its driver, and a server for it.

Ray's job server is part of its dashboard, which is many processes and packages. So a stand-in takes the request, and
the test runs the entrypoint as that server does: by the shell, with the node's environment and the job's variables.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = 8265
PATH = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"

SCRIPT = f"""
export PYTHONPATH=$PWD
ray job submit --no-wait --address http://127.0.0.1:{PORT} --runtime-env-json '{{"env_vars": {{"OWN": "1"}}}}' \
    -- python3 "$1" "it's one \\$word"
"""
DRIVER = """
import json, os, sys, ray

def seen():
    from streamq.compat import switch
    return switch.is_active(), switch.replaces_message_queue(), os.getenv("STREAMQ_MEMORY"), os.getenv("OWN")

ray.init(runtime_env={"env_vars": {"OWN": os.environ["OWN"]}})
task = ray.remote(num_cpus=0, resources={"node1": 1})(seen).remote()  # the other job may have the CPU
print("saw", json.dumps([sys.argv[1:], seen(), ray.get(task, timeout=300)]))
"""


def own_hook(entrypoint, **_):
    print("own hook:", entrypoint[0])


class JobServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"version": "4", "ray_version": "2.61.0", "ray_commit": "", "session_name": ""})

    def do_POST(self):
        self.server.jobs.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer({"job_id": "job", "submission_id": "job"})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@contextlib.contextmanager
def job_server(host):
    with host.entered():
        server = HTTPServer(("127.0.0.1", PORT), JobServer)
    server.jobs = []
    (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
    with server:
        try:
            yield server.jobs
        finally:
            server.shutdown()
            thread.join()


def output_of(cluster, *command, env, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with cluster.driver(*command, env={"PATH": PATH, **env}, **pipes, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output
