"""Certificates for a test cluster, made with the `openssl` command."""

import subprocess


def tls_variables(folder, addresses):
    """Ray's variables for a new authority, and for a certificate from it that names these addresses."""

    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    folder.mkdir()
    (folder / "names").write_text("subjectAltName=" + ",".join(f"IP:{each}" for each in addresses))
    openssl("req -x509 -newkey rsa:2048 -nodes -subj /CN=authority -keyout ca.key -out ca.crt")
    openssl("req -newkey rsa:2048 -nodes -subj /CN=node -keyout tls.key -out request")
    openssl("x509 -req -in request -CA ca.crt -CAkey ca.key -set_serial 1 -extfile names -out tls.crt")
    files = {"SERVER_CERT": "tls.crt", "SERVER_KEY": "tls.key", "CA_CERT": "ca.crt"}
    return {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{name}": str(folder / file) for name, file in files.items()}
