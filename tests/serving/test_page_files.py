import hashlib
import re
from importlib import resources

from starlette.applications import Starlette
from starlette.testclient import TestClient

from saliq.serving.static import page_routes

VENDOR = resources.files("saliq.serving") / "page" / "vendor"


def test_vendored_libraries_are_the_listed_builds_and_have_licences():
    listed = dict(re.findall(r"`(\S+)` \| `([0-9a-f]{64})`", (VENDOR / "README.md").read_text()))
    builds = list(VENDOR.rglob("*.js"))
    found = {
        build.relative_to(VENDOR).as_posix(): hashlib.sha256(build.read_bytes()).hexdigest()
        for build in builds
    }
    assert listed
    assert found == listed
    assert all((build.parent / "LICENSE").is_file() for build in builds)


def test_the_page_and_what_it_names_are_served_and_no_other_file():
    client = TestClient(Starlette(routes=page_routes()))
    page = client.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert page.headers["x-dns-prefetch-control"] == "off"
    scripts = re.findall(r'src="(.+?)"', page.text)
    kinds = {client.get(f"/{script}").headers["content-type"] for script in scripts}
    assert kinds == {"text/javascript; charset=utf-8"}
    others = ("/vendor/README.md", "/static.py", "/%2e%2e/static.py")
    assert [client.get(path).status_code for path in others] == [404] * 3
