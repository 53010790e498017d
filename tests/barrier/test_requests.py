"""Servers, child processes and other threads get what one plain run gives them."""

import http.server
import os
import shutil
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest


@pytest.fixture(params=["http", "https"])
def server(request, shell, tmp_path_factory):
    """Counts its requests, and answers each with ``{"scale": 2}``."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            seen.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "12")
            self.end_headers()
            self.wfile.write(b'{"scale": 2}')

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        shell["key"] = key = str(tmp_path_factory.mktemp("tls") / "key.pem")
        if request.param == "https":
            if not shutil.which("openssl"):
                pytest.skip("needs openssl to make a certificate")
            subprocess.run(
                f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout {key} -out {key}"
                " -addext subjectAltName=IP:127.0.0.1".split(),
                check=True,
                capture_output=True,
            )
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(key)
            serving.socket = context.wrap_socket(serving.socket, server_side=True)
        threading.Thread(target=serving.serve_forever, args=(0.01,), daemon=True).start()
        shell["url"] = f"{request.param}://127.0.0.1:{serving.server_port}"
        yield seen
        serving.shutdown()


TRUST = (
    "import ssl; tls = ssl.create_default_context()\n"
    "url[4] == 's' and tls.load_verify_locations(key)"
)
CLIENTS = {
    "urllib": (
        f"{TRUST}\nimport json, urllib.request as u\n"
        "client = u.build_opener(u.ProxyHandler({}), u.HTTPSHandler(context=tls))",
        "json.load(client.open(url, b'x'))",
    ),
    "requests": (
        "import requests; client = requests.Session(); client.trust_env = False",
        "client.post(url, b'x', verify=key).json()",
    ),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_repeat_sends_nothing_and_gets_the_own_runs_reply(train, shell, server, client):
    setup, reply = CLIENTS[client]
    ran = train(setup, f"assert {reply}['scale'] == 2")
    assert "requests (In [" in ran.notes
    assert "4 steps in a row." in ran.variant.accuracy.reason
    assert server == [b"x"]
    shell.run("step()")
    assert server == [b"x", b"x"]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_request_that_only_a_later_step_would_send(train, server, client):
    setup, reply = CLIENTS[client]
    assert "4 steps in a row." in train(setup, f"turn == 3 and {reply}").variant.accuracy.reason
    assert server == []


def test_a_socket_that_is_open(train, shell):
    near, far = socket.socketpair()
    with near, far:
        shell["near"] = near
        train("", "near.sendall(b'x'); turn == 3 and near.close()")
        near.sendall(b".")
        assert far.recv(100) == b"x."


@pytest.mark.parametrize(
    "lines",
    [
        "assert int(subprocess.check_output('echo x >> a; echo 7', shell=True, text=True)) == 7",
        "os.system('echo x >> a')",
        "subprocess.Popen(['sh', '-c', 'echo x >> a']).wait()",
        "p = multiprocessing.Process(target=os.system, args=['echo x >> a']); p.start(); p.join()",
    ],
)
def test_one_child_process_runs(train, lines):
    assert "child processes" in train("import multiprocessing, subprocess", lines).notes
    assert Path("a").read_text() == "x\n"


def test_a_child_that_answers_through_a_pipe_narrows_the_step(train, shell):
    setup = "import subprocess as s; child = s.Popen(['tee', 'a'], stdin=-1, stdout=-1, text=True)"
    train(setup, "print(1, file=child.stdin, flush=True); child.stdout.readline()", is_whole=False)
    shell["child"].communicate()
    assert Path("a").read_text() == "1\n"


@pytest.mark.parametrize("kind", ["queue.Queue", "queue.SimpleQueue", "multiprocessing.Queue"])
def test_another_thread_gets_one_item(train, shell, kind):
    setup = f"""
        import multiprocessing, queue
        q, got = {kind}(), []
        worker = threading.Thread(target=lambda: got.extend(iter(q.get, None))); worker.start()
    """
    try:
        train(setup, "q.put(turn)")
    finally:
        shell.run("q.put(None); worker.join()")
    assert shell["got"] == [1]


def test_the_repeats_take_no_batch_from_a_prefetcher(train, shell):
    train("import queue; q = queue.Queue(); [q.put(n) for n in range(9)]", "q.get(); q.task_done()")
    assert (list(shell["q"].queue), shell["q"].unfinished_tasks) == (list(range(1, 9)), 8)


def test_a_pools_job_runs_only_for_its_result(train, shell):
    setup = """
        from concurrent.futures import ThreadPoolExecutor, as_completed
        pool = ThreadPoolExecutor(1)
        def upload(n): open("a", "a").write(str(n)); return n
    """
    lines = """
        pool.submit(upload, turn)
        assert [job.result() for job in as_completed([pool.submit(upload, -turn)])] == [-turn]
        with ThreadPoolExecutor(2) as own: assert list(own.map(abs, [-turn])) == [turn]
    """
    assert "4 steps in a row." in train(setup, lines).variant.accuracy.reason
    shell["pool"].shutdown()
    assert Path("a").read_text() == "1-1"


def test_a_list_that_a_worker_takes_from_is_a_queue_too(train, shell):
    setup = """
        pending, sent, stop = [], [], threading.Event()
        def work():
            while not stop.wait(0.005):
                if pending: sent.append(pending.pop())
        worker = threading.Thread(target=work); worker.start()
    """
    try:
        train(setup, "pending.append(turn)", is_whole=False)
    finally:
        shell.run("stop.set(); worker.join()")
    assert shell["sent"] == [1]


def test_other_threads_write_print_and_log_as_usual(train, shell):
    setup = """
        import logging
        log, stop, ticks = logging.Logger("ticks"), threading.Event(), [0]
        log.addHandler(logging.FileHandler("a")); logging.getLogger("ticks").handlers = log.handlers
        def tick():
            while not stop.wait(0.005):
                log.error("."); open("b", "a").write(".\\n"); ticks[0] += 1
        ticking = threading.Thread(target=tick); ticking.start()
    """
    try:
        train(setup, "time.sleep(0.005)")
    finally:
        shell.run("stop.set(); ticking.join(); logging.getLogger('ticks').handlers = []")
    assert Path("a").read_text() == Path("b").read_text() == ".\n" * shell["ticks"][0]


@pytest.mark.slow
def test_a_loaders_workers_are_not_held_up(train):
    setup = "loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)"
    ran = train(setup, "assert sum(map(len, loader)) == 4")
    assert "Left out" not in ran.notes


def test_the_environment_and_the_folder_are_put_back(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNS", "")
    monkeypatch.delenv("LATER", raising=False)
    lines = (
        "os.environ['TURNS'] += 'x'; turn == 2 and (os.environ.update(LATER='1'), os.chdir('/'))"
    )
    train("", lines)
    assert (os.environ["TURNS"], os.environ.get("LATER"), Path.cwd()) == ("x", None, tmp_path)
