"""Detection of network file systems."""

import os

_MOUNT_TABLE = "/proc/self/mountinfo"
_NETWORK_TYPES = frozenset(
    b"9p afs beegfs ceph cifs fuse.ceph-fuse fuse.glusterfs fuse.juicefs fuse.sshfs gpfs lustre"
    b" nfs nfs4 smb3".split()
)


def is_network_file_system(path: str) -> bool:
    """Return whether `path` is on a network file system.

    Linux only: on macOS, SQLite detects network file systems and disables WAL itself.
    """
    device = os.stat(path).st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}".encode()
    try:
        with open(_MOUNT_TABLE, "rb") as mounts:
            for fields in map(bytes.split, mounts):
                if fields[2] == device_number:
                    return fields[fields.index(b"-") + 1] in _NETWORK_TYPES
    except OSError:
        pass
    return False
