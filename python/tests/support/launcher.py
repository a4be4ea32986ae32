"""Starting Python under mpirun, on this host's loopback alone, as any user and on any cores."""

import importlib.util
import shutil
import subprocess
import sys

from processes import PATIENCE, script_environment

SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # containers forbid it
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_ess_singleton_isolated": "1",
}


def why_not_mpi():
    """None if the tests can use it."""
    if not importlib.util.find_spec("pytdict._mpi"):
        return "pytdict was built without MPI"
    if not importlib.util.find_spec("mpi4py"):
        return "it needs mpi4py"
    return None if shutil.which("mpirun") else "it needs mpirun"


def mpirun(ranks, *arguments):
    """The exit code, output and errors. An exception on one rank ends them all."""
    command = ["mpirun", "-n", str(ranks), sys.executable, "-B", "-m", "mpi4py", *arguments]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen(command, env=script_environment() | SETTINGS, text=True, **pipes) as job:
        try:
            output, errors = job.communicate(timeout=4 * PATIENCE)
        except subprocess.TimeoutExpired:
            job.terminate()  # killing it would leave the ranks
            output, errors = job.communicate()
            errors += "\nthe ranks hung"
    return job.returncode, output, errors
