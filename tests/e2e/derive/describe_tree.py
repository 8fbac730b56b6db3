"""Prints, as JSON, all that a process can see of each file under a folder.

Left out are inode numbers, access and change times, and the sizes and link counts of folders, which
also differ between two unpacks of one image.
"""

import hashlib
import json
import os
import stat
import sys


def describe(path, status):
    facts = {"mode": oct(status.st_mode), "owner": [status.st_uid, status.st_gid],
             "mtime": status.st_mtime_ns, "device": status.st_rdev,
             "xattrs": {name: os.getxattr(path, name, follow_symlinks=False).hex()
                        for name in os.listxattr(path, follow_symlinks=False)}}
    if not stat.S_ISDIR(status.st_mode):
        facts["links"] = status.st_nlink
    if stat.S_ISLNK(status.st_mode):
        facts["target"] = os.readlink(path)
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            facts["content"] = hashlib.sha256(file.read()).hexdigest()
    return facts


def walk(path):
    # overlayfs lists a whiteout in a folder that is in one layer only, but has no such file.
    if os.path.lexists(path):
        status = os.lstat(path)
        yield path, status
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else []:
            yield from walk(os.path.join(path, name))


def main():
    os.chdir(sys.argv[1])
    tree, first_names = {}, {}
    for path, status in walk("."):
        tree[path] = describe(path, status)
        if not stat.S_ISDIR(status.st_mode):
            inode = status.st_dev, status.st_ino
            tree[path]["same file as"] = first_names.setdefault(inode, path)
    json.dump(tree, sys.stdout)


if __name__ == "__main__":
    main()
