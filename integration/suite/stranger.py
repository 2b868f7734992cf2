"""Usage: stranger.py ADDRESS PID COMMAND... COMMAND joins the job through a recording relay on port 7001."""
import os
import re
import resource
import select
import socket
import ssl
import subprocess
import sys
import threading

from lib import *

host, port = sys.argv[1].split(":")
pid, join = sys.argv[2], sys.argv[3:]
connect = lambda: socket.create_connection((host, int(port)), timeout=10)
recorded = []


def relay(listener):
    while True:
        near, far = listener.accept()[0], connect()
        recorded.append(bytearray())
        with near, far:
            while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if ready is near else near).sendall(data)
                recorded[-1] += data if ready is near else b""


def answer(peer, message):
    """Sends a message, and returns all that comes back."""
    heard = b""
    with peer, contextlib.suppress(ConnectionError, ssl.SSLError):
        peer.sendall(message)
        while data := peer.recv(65536):
            heard += data
    return heard


# A crowd that says nothing does not keep a real PE out.
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
crowd = [connect() for _ in range(1000)]
threading.Thread(target=relay, args=[socket.create_server(("127.0.0.1", 7001))], daemon=True).start()
subprocess.run(join, check=True, timeout=10)
incarnation = status(M[0])["pes"][1]["incarnation"]
subprocess.run(["umount", join[3]], check=True)
eventually(lambda: status(M[0])["pes"][1]["state"] == "down")

assert len(answer(connect(), os.urandom(5000))) < 10  # at most TLS's alert
answer(connect(), recorded[0])
same((status(M[0])["pes"][1]["state"], status(M[0])["pes"][1]["incarnation"]), ("down", incarnation))
careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
same(answer(careless.wrap_socket(connect()), b"\2\0\0\0{}"), b"")

# On the socket that hands out memory, neither another user nor a wrong token gets a descriptor.
with open(f"/proc/{pid}/net/unix") as table:
    [name] = set(re.findall(r"@(shmemfs/memory/\w+)", table.read()))
ask = f"""
import socket, contextlib
peer = socket.socket(socket.AF_UNIX); peer.connect("\\0{name}")
with contextlib.suppress(ConnectionError):
    peer.send(bytes(16)); assert socket.recv_fds(peer, 1, 1)[1] == []
"""
for user in 0, 65534:
    subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", f"--setuid={user}", sys.executable, "-c", ask], check=True)
stolen = subprocess.run(["cat", os.readlink(f"{M[0]}/ptr/self/heap")], user=65534, capture_output=True)
assert b"Permission denied" in stolen.stderr and not stolen.stdout, stolen

subprocess.run(join[:2] + [f"{host}:{port}/{join[2].split('/')[1]}"] + join[3:], check=True, timeout=10)
