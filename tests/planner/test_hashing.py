"""A digest that changes empties every user's cache, so each is pinned."""

from barca.planner import hashing

TOKEN = "a" * 32 + "b" * 32


def test_digests_are_pinned():
    assert hashing.digest("a", "b") == "59b271ae1bbcb1d31d41929817f4b16f"
    assert hashing.definition_hash({"code": "1", "kind": "asset"}) == "814132b60b5b644edfbf28aa9f70f5e2"
    assert hashing.run_hash("d", "k=1", [TOKEN]) == "e644ef0ec95f6c42c2fe25a4c41bd267"
    assert hashing.result_id("r", [TOKEN], ["reads"], "content") == "42e0d0b72862072863c7279649347b5e"
    assert (
        hashing.collected_token("keys", [TOKEN])
        == "805df1fa5e2ae3a17a8ae507ceef2321cd8c54d64ece2d9b1de25129fa7a2fa4"
    )
    assert hashing.version_token("7") == "2312dfa0794bad6410e4e212c462c995"
    assert hashing.bytes_digest(b"a") == "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"


def test_a_run_hash_ignores_which_result_an_input_gave():
    other = "a" * 32 + "c" * 32
    assert hashing.run_hash("d", "", [TOKEN]) == hashing.run_hash("d", "", [other])
    assert hashing.result_id("r", [TOKEN], [], "") != hashing.result_id("r", [other], [], "")
    assert not hashing.same_result(TOKEN, other)


def test_a_file_has_the_digest_of_its_bytes(tmp_path):
    (tmp_path / "f").write_bytes(b"a")
    assert hashing.file_digest(str(tmp_path / "f")) == hashing.bytes_digest(b"a")
