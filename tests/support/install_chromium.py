"""Installs a browser for the dashboard tests: Debian's where we may, else Playwright's own."""

import os
import shutil
import subprocess
import sys

if shutil.which("apt-get") and os.geteuid() == 0:
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(["apt-get", "install", "-qq", "-y", "chromium"], check=True)
else:
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
