"""Installed distributions count by version, and editable ones as source."""

import os
import shutil
import sys

import pytest
from support.sources import hashed

PIPELINE = "import shop\n@asset()\ndef v(): return shop.N\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    return folder


def install(site, entry, module=None, **files):
    for old in site.glob(entry.partition("-")[0] + "-*"):
        shutil.rmtree(old)
    modified = site.stat().st_mtime_ns
    (site / entry).mkdir()
    if module:
        (site / module).mkdir(exist_ok=True)
    for name, text in {"RECORD": f"{module}/__init__.py,,", **files}.items():
        (site / entry / name).write_text(text)
    os.utime(site, ns=(modified + 10**9,) * 2)  # two installs may fall in one tick of the clock


def versions(site):
    parts = hashed(site.parent / "project", PIPELINE, False)
    return {
        name.removeprefix("package "): part for name, part in parts.items() if name.startswith("package ")
    }


def test_a_package_counts_with_what_it_requires(site):
    assert versions(site) == {"shop": "absent"}
    needs = "Requires-Dist: Tax_Rules>=1\nRequires-Dist: unrelated; extra == 'all'\n"
    install(site, "py_shop-1.0.dist-info", "shop", METADATA=needs)
    install(site, "tax_rules-2.0.dist-info", "tax")
    install(site, "unrelated-1.dist-info", "unrelated")
    assert versions(site) == {"py-shop": "1.0", "tax-rules": "2.0"}
    install(site, "tax_rules-2.1.dist-info", "tax")
    assert versions(site) == {"py-shop": "1.0", "tax-rules": "2.1"}


def test_a_version_may_be_only_in_the_metadata(site):
    install(site, "shop.egg-info", "shop", **{"PKG-INFO": "Name: shop\nVersion: 3.1\n"})
    assert versions(site) == {"shop": "3.1"}


def test_a_git_install_counts_by_commit(site):
    install(site, "shop-1.dist-info", "shop", **{"direct_url.json": '{"commit_id": "0123456789abcdef"}'})
    assert versions(site) == {"shop": "1@01234567"}


def test_a_folder_installed_again_under_one_version_counts_by_content(site):
    def reinstalled(code, script):
        record = f"shop/__init__.py,sha256={code},1\n../../bin/shop,sha256={script},1"
        install(site, "shop-1.dist-info", "shop", RECORD=record, **{"direct_url.json": '{"dir_info": {}}'})
        return versions(site)

    assert reinstalled("a", "here") == reinstalled("a", "there") != reinstalled("b", "here")


@pytest.mark.parametrize("marker", ["shop.pth", "__editable__.shop-1.pth", "shop.egg-link"])
def test_an_editable_install_counts_as_source(site, marker):
    (site / marker).touch()
    install(site, "shop-1.dist-info")
    sys.path.append(str(site.parent / "checkout"))
    text = PIPELINE + "--- ../checkout/shop/__init__.py\nN = <<1|2>>"
    assert hashed(site.parent / "project", text, False) != hashed(site.parent / "project", text, True)


def test_a_target_folder_holds_installed_packages_beside_the_users_own_code(tmp_path):
    vendor = tmp_path / "vendor"
    vendor.mkdir()
    install(vendor, "shop-1.0.dist-info", "shop")
    install(vendor, "mine.egg-info", "mine")
    for name in ("shop", "mine"):
        (vendor / name / "__init__.py").write_text("N = 1")

    def parts():
        pipeline = "import shop, mine\n@asset()\ndef v(): return shop.N + mine.N\n"
        return hashed(tmp_path / "project", pipeline, False, PYTHONPATH=str(vendor))

    assert parts()["package shop"] == "1.0"
    assert [name for name in parts() if "__init__" in name] == ["helper mine/__init__.py:N"]
    shutil.copytree(vendor / "shop-1.0.dist-info", vendor / "shop-2.0.dist-info")
    os.utime(vendor / "shop-2.0.dist-info/RECORD", (4e9, 4e9))
    os.utime(vendor, (4e9, 4e9))
    assert parts()["package shop"].startswith("2.0@")
