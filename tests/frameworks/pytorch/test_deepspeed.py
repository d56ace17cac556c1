from tests.support.events import steps
from tests.support.processes import ROOT, run_python

SCRIPT = """
import sys, warnings
sys.path.append(sys.argv[2])
import deepspeed, torch
from gradlog import GradLogger, GradlogWarning
from tests.support.models import loss_of, mlp

warnings.simplefilter("always", GradlogWarning)
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # minutes of C++ compiling
store = torch.distributed.FileStore(sys.argv[1] + "/store", 1)
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
for stage in (0, 2):
    net = mlp()
    config = {"train_batch_size": 6, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(net.parameters())
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    with GradLogger(sys.argv[1]).attach(net if stage else engine):
        for _ in range(2):
            loss_of(engine).backward() if stage else engine.backward(loss_of(engine))
            engine.step()
"""


def test_deepspeed_gets_one_warning_and_no_wrong_numbers(tmp_path):
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = run_python(SCRIPT, tmp_path, ROOT / ".venv/deepspeed", DS_ACCELERATOR="cpu", **alone)
    assert result.stderr.count("gradlog: ") == result.stderr.count("gradlog: DeepSpeed") == 2
    assert steps(tmp_path) == []
