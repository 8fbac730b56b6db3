"""Kernel TLS, in a virtual machine whose kernel has it. This shows correctness, not speed."""

import re

import pytest

from harness import BINARY, MIB, make_blob, need
from harness.qemu import Guest

pytestmark = [pytest.mark.qemu, pytest.mark.timeout(400)]

CONFIG = b"""
listen: 127.0.0.1:5000
data_dir: /data
max_size: 64MiB
upstreams: {}
limits: {header_timeout: 2m}
"""

# The reader pauses after one byte and the socket buffers are small, so the server has to wait for
# the client.
SCRIPT = r"""
echo 4096 16384 65536 > /proc/sys/net/ipv4/tcp_wmem
echo 4096 65536 131072 > /proc/sys/net/ipv4/tcp_rmem
touch /log
stowage serve --config /stowage.yaml 2> /log &
server=$!
trap 'cat /log' EXIT
until grep -q listening /log; do kill -0 $server; sleep 0.1; done

url=https://127.0.0.1:5000
fetch() { curl --silent --show-error --fail --cacert /data/tls/ca.crt "$@"; }

fetch --tls-max 1.2 --header 'Content-Type: application/octet-stream' --data-binary @/blob \
    "$url/v2/app/blobs/uploads/?digest=$digest"

for version in 1.2 1.3; do
    fetch --tlsv$version --tls-max $version $url/v2/app/blobs/$digest $url/v2/app/blobs/$digest | {
        dd bs=1 count=1 2> /dev/null
        cat
    } > /received
    cat /blob /blob | cmp - /received
    echo "TLS $version gave the right bytes"
done

# Only the server asks for kernel TLS, so TlsTxSw counts each of the three connections once.
kill $server
wait $server
cat /proc/net/tls_stat
"""


def test_stored_blob_goes_by_sendfile_to_kernel_tls(new_folder):
    blob = make_blob(2 * MIB + 12345)
    guest = Guest(new_folder("guest"))
    guest.add_modules("gf128mul", "ghash-generic", "ctr", "gcm", "tls")
    guest.add_program(BINARY)
    guest.add_program(need("curl"))
    guest.add_file("/stowage.yaml", CONFIG)
    guest.add_file("/blob", blob.data)

    output = guest.run(f"digest={blob.digest}\n{SCRIPT}")

    for version in ("1.2", "1.3"):
        assert f"TLS {version} gave the right bytes" in output
    assert re.search(r"^TlsTxSw\s+3\s", output, re.MULTILINE), output
    assert re.search(r"^TlsDecryptError\s+0\s", output, re.MULTILINE), output
