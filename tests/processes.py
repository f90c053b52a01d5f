"""Python processes that fork from a server with the slow libraries loaded, which saves seconds each.

The server does not import `cowa_plugin`. Use `subprocess` to test which libraries a command imports.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "sklearn.base", "timm", "torch._dynamo"])


class PythonProcess:
    """Like `subprocess.Popen([sys.executable, *arguments])` with captured text output.

    `arguments` start with `-m MODULE`, `-c CODE` or a script. `environment` is added to the current one.
    """

    def __init__(self, *arguments, cwd=None, **environment):
        self.arguments = list(map(str, arguments))
        self._directory = TemporaryDirectory()
        self._output_paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        child_arguments = (self.arguments, cwd or Path.cwd(), os.environ | environment, self._output_paths)
        self._process = _CONTEXT.Process(target=_run_main, args=child_arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def communicate(self):
        """Wait for the process to exit, and return its standard output and standard error."""
        self._process.join()
        with self._directory:
            return [path.read_text() for path in self._output_paths]


def run_python(*arguments, check=True, **options):
    """Run a `PythonProcess` to its end, and return a `subprocess.CompletedProcess`."""
    process = PythonProcess(*arguments, **options)
    stdout, stderr = process.communicate()
    assert not (check and process.returncode), stderr
    return subprocess.CompletedProcess(process.arguments, process.returncode, stdout, stderr)


def start_cli(*arguments, **options):
    return PythonProcess("-m", "cowa_plugin", *arguments, **options)


def _run_main(arguments, working_directory, environment, output_paths):
    gc.freeze()  # Otherwise a collection copies the server's pages.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits an ignored SIGINT.
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    first_argument, *sys.argv[:] = arguments
    script_directory = Path.cwd() if first_argument in ("-m", "-c") else Path(first_argument).resolve().parent
    sys.path[:0] = [str(script_directory), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    if first_argument == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif first_argument == "-c":
        exec(sys.argv[0], {"__name__": "__main__"})
    else:
        sys.argv.insert(0, first_argument)
        runpy.run_path(first_argument, run_name="__main__")
