"""A server and all that is around it, in a network namespace that has only `lo`.

Whatever name an SDK dials leads to that server. `e2b_suite.rs` makes the namespaces.
"""

import contextlib
import http.server
import os
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

DOMAIN = "sandboxes.test"
BINARY = os.environ["TEST_BINARY"]
SCRATCH = Path.cwd()
CALLER = int(os.environ["TEST_CALLER"])
# Otherwise the SDKs have only the domain and the key, and use TLS.
WITH_URLS = os.environ["TEST_FORM"] == "urls"
API = "http://127.0.0.1:8080" if WITH_URLS else f"https://api.{DOMAIN}"
# The ceiling has a GiB for root, and otherwise the default.
MEMORY_MB = 1024 if CALLER == 0 else 384
MOCK = ("127.0.0.1", 8001)
# In a fleet, where the pods expect Kubernetes.
API_SERVER = os.environ.get("TEST_API_SERVER")
ENTRY_HOME = str(SCRATCH.parent / "entry")


def eventually(holds, patience=60):
    deadline = time.monotonic() + patience
    while not (found := holds()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def sh(script):
    subprocess.run(["bash", "-ec", script], cwd=SCRATCH, check=True)


def as_caller(words):
    ids = f"--reuid={CALLER} --regid={CALLER} --clear-groups" if CALLER != os.getuid() else ""
    return ["setpriv", *ids.split(), "--ambient-caps=-all", "--inh-caps=-all", BINARY, *words]


def bulkhead(words, **variables):
    command, env = as_caller(words.split()), os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def answer_every_name(listener):
    while True:
        query, asker = listener.recvfrom(512)
        end = query.index(b"\0", 12) + 5
        is_a = query[end - 4 : end - 2] == b"\0\1"
        head = query[:2] + b"\x81\x80\0\1\0" + bytes([is_a]) + b"\0\0\0\0"
        record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4\x7f\0\0\1" * is_a
        listener.sendto(head + query[12:end] + record, asker)


class Mock(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"mock")

    def log_message(self, *_):
        pass


def lead_to_the_api_server():
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    address, port = API_SERVER.split(":")
    listener = socket.create_server((address, int(port)))

    def serve():
        while True:
            ends = [listener.accept()[0], socket.socket(socket.AF_UNIX)]
            ends[1].connect(str(SCRATCH.parent / "api.sock"))
            for way in (ends, ends[::-1]):
                threading.Thread(target=pump, args=way, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()


def build():
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this is not a namespace"
    sh(f"""
        ip link set lo up
        echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
        echo 'nameserver 127.0.0.1' >resolv.conf
        printf 'passwd: files\\ngroup: files\\nhosts: files dns\\n' >nsswitch.conf
        for file in resolv.conf nsswitch.conf; do mount --bind $file /etc/$file; done
        new='openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
        $new -keyout ca.key -out ca.pem -subj /CN=authority -addext keyUsage=keyCertSign 2>/dev/null
        $new -keyout key.pem -out cert.pem -subj /CN=server -CA ca.pem -CAkey ca.key \\
            -addext 'subjectAltName=DNS:*.{DOMAIN}' -addext basicConstraints=CA:false 2>/dev/null
        chown {CALLER} key.pem
    """)
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind(("127.0.0.1", 53))
    mock = http.server.ThreadingHTTPServer(MOCK, Mock)
    threading.Thread(target=answer_every_name, args=[names], daemon=True).start()
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    os.environ["SSL_CERT_FILE"] = os.environ["NODE_EXTRA_CA_CERTS"] = str(SCRATCH / "ca.pem")
    if API_SERVER:
        lead_to_the_api_server()


def serve(words, **variables):
    with open(SCRATCH / "server.log", "a") as log:
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *as_caller(["serve", *words.split()])[1:]],
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | variables,
        )
    assert b"listening" in process.stdout.readline(), (SCRATCH / "server.log").read_text()
    return process


def is_ready(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/ready"):
        return True


class Server:
    def start(self, flags=""):
        tls = f"--tls-cert {SCRATCH}/cert.pem --tls-key {SCRATCH}/key.pem"
        where = "127.0.0.1:8080" if WITH_URLS else f"127.0.0.1:443 {tls}"
        pins = [f"--resolve {it}.test:80={MOCK[0]}:{MOCK[1]}" for it in ("one", "two", "three")]
        words = f"""{" ".join(pins)} --allow one.test --allow two.test {flags}
            {os.environ["TEST_CEILING"]}"""
        self.others = []
        if API_SERVER:
            words += " --peer-listen 127.0.0.1:0"
            holder = f"--listen 127.0.0.1:8081 --domain {DOMAIN}:8080 --pod holder {words}"
            self.others.append(serve(holder))
            eventually(lambda: is_ready("http://127.0.0.1:8081"))
            entry = f"--listen {where} --pod entry --max-sandboxes 0 {words}"
            self.process = serve(entry, BULKHEAD_HOME=ENTRY_HOME)
            eventually(lambda: is_ready(API))
        else:
            self.process = serve(f"--listen {where} --domain {DOMAIN} {words}")

    def kill(self):
        for process in [self.process, *self.others]:
            process.kill()
            process.communicate()

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10
