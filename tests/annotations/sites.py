"""Small real sites on which the tests run the toolbar."""

import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

from tests.support.polling import wait_until
from tests.support.repos import make_repo
from tests.support.server import find_free_port, run_server

NODE_MODULES = Path(__file__).parents[2] / ".tools/web-apps/node_modules"

STYLESHEET = """body { margin: 0; padding: 40px; font: 16px sans-serif; }
button { padding: 12px 20px; border: 0; color: white; }
#buy { background: gray; }
"""
STATIC_PAGE = """<!doctype html>
<meta charset="utf-8">
<link rel="icon" href="data:,"><link rel="stylesheet" href="/style.css">
<h1>Bike shop</h1>
<p id="intro">Hand-built wheels since 1987.</p>
<button id="buy" class="big primary" aria-label="Buy a bike"
  onclick="window.bought = 1">Buy</button>
<form id="login">
<label>Password <input type="password" value="hunter2-secret"></label></form>
<div id="list" style="height: 60px; overflow: auto">
<p>One</p><p style="height: 300px">Two</p></div>
<dialog><button disabled>Pay</button></dialog>
<div style="height: 2000px"></div>
<script src="/app.js"></script>
<script src="SERVER/toolbar.js"></script>
"""
VITE_FILES = {
    ".gitignore": "node_modules\n.cache\n",
    "package.json": '{"type": "module", "private": true, "scripts": {"dev": "vite"}}\n',
    "vite.config.js": """import react from "@vitejs/plugin-react";
import vue from "@vitejs/plugin-vue";
import { svelte } from "@sveltejs/vite-plugin-svelte";
export default { plugins: [react(), vue(), svelte()], cacheDir: ".cache/node_modules" };
""",
    "index.html": """<!doctype html>
<link rel="icon" href="data:,">
<div id="react"></div><div id="vue"></div><div id="svelte"></div>
<script type="module" src="/src/main.jsx"></script>
<script src="SERVER/toolbar.js"></script>
""",
    "src/main.jsx": """import { createRoot } from "react-dom/client";
import { mount } from "svelte";
import { createApp } from "vue";
import Basket from "./Basket.vue";
import Rating from "./Rating.svelte";
import { Shop } from "./Shop.jsx";

createRoot(document.getElementById("react")).render(<Shop />);
createApp(Basket).mount("#vue");
mount(Rating, { target: document.getElementById("svelte") });
""",
    "src/Shop.jsx": """import { BuyButton } from "./BuyButton.jsx";

export function Shop() {
  return <main><h1>Bike shop</h1><BuyButton /></main>;
}
""",
    "src/BuyButton.jsx": "export function BuyButton() {\n  return <button>Buy</button>;\n}\n",
    "src/Basket.vue": "<template>\n  <p>Your basket</p>\n</template>\n",
    "src/Rating.svelte": "<div>\n  <p>Five stars</p>\n</div>\n",
}


@dataclass
class StaticSite:
    repo: Path
    url: str
    server_port: int  # the port from which the page loads the toolbar
    request_hooks: list  # functions that are called before each request is served

    @property
    def untrusted_url(self):
        """A URL with credentials is not trusted, so autofix starts no browser for it."""
        return self.url.replace("//", "//user@")

    def run_server(self, *args):
        return run_server("--repo", self.repo, *args, port=self.server_port)

    def read_file(self, name):
        return (self.repo / name).read_text()


def make_static_repo(root, server_port):
    html = STATIC_PAGE.replace("SERVER", f"http://127.0.0.1:{server_port}")
    files = {"index.html": html, "style.css": STYLESHEET, "app.js": "let ready = 1;\n"}
    return make_repo(root, files)


@contextmanager
def serve_directory(root, request_hooks=()):
    class RequestHandler(SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=root)

        def do_GET(self):
            for hook in request_hooks:
                hook()
            super().do_GET()

        def end_headers(self):
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://localhost:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def serve_vite_app(root, server_port):
    if not NODE_MODULES.exists():
        pytest.skip("Run scripts/tools/web-apps.")
    html = VITE_FILES["index.html"].replace("SERVER", f"http://127.0.0.1:{server_port}")
    make_repo(root, {**VITE_FILES, "index.html": html})
    (root / "node_modules").symlink_to(NODE_MODULES)
    vite_port = find_free_port()
    url = f"http://127.0.0.1:{vite_port}/"
    command = [NODE_MODULES / ".bin/vite", "--host", "127.0.0.1", "--port", str(vite_port)]

    def is_vite_ready():
        with suppress(httpx2.TransportError):
            return httpx2.get(url, trust_env=False).is_success

    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE) as vite_process:
        try:
            wait_until(is_vite_ready)
            yield url
        finally:
            vite_process.terminate()


def open_page(page, url):
    page.goto(url)
    page.wait_for_selector("patchloop-toolbar[data-connection=online]", state="attached")


def annotate_element(page, locator, comment):
    page.get_by_role("button", name="Annotate").click()
    locator.click(force=True)
    page.get_by_role("textbox", name="Note").fill(comment)
    page.keyboard.press("Enter")


def list_page_annotations(server, url):
    session_id = server.create_session(url, reuse=True)
    return server.get_json(f"/sessions/{session_id}")["annotations"]
