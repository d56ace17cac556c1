"""Installs the browsers that the dashboard's tests need and PATH lacks: Debian's where we may."""

import os
import shutil
import subprocess
import sys

COMMANDS = {"chromium": ["chromium"], "firefox-esr": ["firefox-esr", "firefox"]}

missing = [package for package, names in COMMANDS.items() if not any(map(shutil.which, names))]
if missing and shutil.which("apt-get") and os.geteuid() == 0:
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(["apt-get", "install", "-qq", "-y", *missing], check=True)
elif "firefox-esr" in missing:
    sys.exit("The tests need Firefox on PATH. On Debian: sudo apt-get install firefox-esr")
elif missing:
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
