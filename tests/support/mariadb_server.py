"""A real MariaDB server on loopback, which tests can kill and start again."""

import getpass
import subprocess

import pymysql
from support.servers import ServerProcess, find_executable


class MariaDbServer(ServerProcess):
    """`url` names an empty database. `options` are further arguments of `mariadbd`."""

    def __init__(self, *options):
        super().__init__()
        self.options = options
        self.url = f"mysql+pymysql://root@127.0.0.1:{self.port}/plant"

    def configure(self):
        common = ["--no-defaults", f"--datadir={self.directory / 'data'}", f"--user={getpass.getuser()}"]
        common += ["--innodb-log-file-size=8M", "--skip-name-resolve"]
        install = [find_executable("mariadb-install-db"), *common, "--auth-root-authentication-method=normal"]
        subprocess.run([*install, "--skip-test-db"], check=True, capture_output=True)
        init_file = self.directory / "init.sql"
        init_file.write_text("CREATE DATABASE IF NOT EXISTS plant CHARACTER SET utf8mb4;\n")
        return [
            find_executable("mariadbd"),
            *common,
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.directory / 'socket'}",
            f"--init-file={init_file}",
            *self.options,
        ]

    def is_ready(self):
        try:
            pymysql.connect(host="127.0.0.1", port=self.port, user="root", database="plant").close()
        except pymysql.OperationalError:
            return False
        return True
