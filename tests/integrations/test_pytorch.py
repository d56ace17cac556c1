import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from ignite.engine import Engine
from ignite.handlers import TensorboardLogger

import gradlog
from gradlog import GradLogger
from gradlog.integrations import huggingface, ignite
from gradlog.integrations import lightning as lightning_integration
from tests.support.events import logged, steps
from tests.support.models import (
    assert_gradients,
    implied_gradients,
    loss_of,
    mlp,
    sgd,
    train,
    weights_of,
)

pytestmark = pytest.mark.slow


def assert_records(directory, history, expected_steps, prefix=""):
    records = logged(directory)
    assert [one.step for one in records] == expected_steps
    for one, before, after in zip(records, history[:-1], history[1:], strict=True):
        assert_gradients(one, implied_gradients(before, after), prefix)


def record_weights(optimizer, net, history):
    optimizer.register_step_post_hook(lambda *_: history.append(weights_of(net)))
    return optimizer


class Lit(lightning.LightningModule):
    def __init__(self, history):
        super().__init__()
        self.net, self.history = mlp(), history

    def training_step(self, batch):
        return loss_of(self.net)

    def configure_optimizers(self):
        return record_weights(sgd(self), self, self.history)


@pytest.mark.parametrize("board", [True, False], ids=["tensorboard", "no_logger"])
def test_lightning_logs_clipped_accumulated_gradients_and_resumes(tmp_path, board, notices):
    history = [weights_of(Lit([]))]
    logger = board and lightning.pytorch.loggers.TensorBoardLogger(tmp_path, version=0)
    for epochs, checkpoint in ((1, None), (2, tmp_path / "saved.ckpt")):
        trainer = lightning.Trainer(
            default_root_dir=tmp_path,
            logger=logger,
            callbacks=[lightning_integration.GradlogCallback()],
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.05,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Lit(history), torch.utils.data.DataLoader(range(4)), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert_records(tmp_path, history, [0, 1, 2, 3])
    assert bool(list(tmp_path.rglob("*.gradlog"))) != board and notices() == []


def test_a_callback_checks_its_options_at_once():
    with pytest.raises(ValueError, match="every must be"):
        lightning_integration.GradlogCallback(every=0)
    with pytest.raises(TypeError, match="evry"):
        huggingface.GradlogCallback(evry=1)


@pytest.mark.usefixtures("two_threads")
def test_distilgpt2_under_the_trainer_agrees_with_its_grad_norm_and_resumes(tmp_path, notices):
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        "A gradient says which way the loss goes up, and training steps the other way. " * 12,
        return_tensors="pt",
    ).input_ids[0]
    data = [{"input_ids": row, "labels": row} for row in tokens[:160].reshape(16, 10)]
    for max_steps, resume in ((2, None), (4, True)):
        trainer = transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
            transformers.TrainingArguments(
                tmp_path,
                max_steps=max_steps,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                logging_steps=1,
                save_strategy="no" if resume else "steps",
                save_only_model=True,
                report_to="tensorboard",
                use_cpu=True,
                disable_tqdm=True,
            ),
            train_dataset=data,
            callbacks=[huggingface.GradlogCallback(when="backward")],
        )
        trainer.train(resume_from_checkpoint=resume)
    own = {e["step"]: e["grad_norm"] for e in trainer.state.log_history if "grad_norm" in e}
    ours = {one.step: one.norm() for one in logged(tmp_path)}
    assert list(own) == [1, 2, 3, 4] and min(own.values()) > 1  # Every step was clipped.
    assert ours == pytest.approx(own, rel=1e-3)
    traces = [run.trace for run in gradlog.read(tmp_path).runs.values()]
    history = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    for key, field in (("step", "steps"), ("grad_norm", "global_norm"), ("loss", "loss")):
        traced = [value for trace in traces for value in getattr(trace, field)]
        assert traced == pytest.approx([entry[key] for entry in history], rel=1e-3)
    assert not list(tmp_path.rglob("*.gradlog")) and notices() == []


def test_ignite_logs_at_its_iteration_and_resumes(tmp_path):
    net = mlp()
    history, state = [weights_of(net)], None
    optimizer = record_weights(sgd(net), net, history)
    with TensorboardLogger(tmp_path) as board:
        for epochs in (1, 2):
            engine = Engine(lambda engine, batch: train(net, 1, optimizer))
            ignite.GradlogHandler(board).attach(engine, net)
            if state:
                engine.load_state_dict({**state, "max_epochs": epochs})
            engine.run(range(2), max_epochs=epochs)
            state = engine.state_dict()
    assert_records(tmp_path, history, [1, 2, 3, 4])
    train(net)
    assert steps(tmp_path) == [1, 2, 3, 4]


def test_plain_attach_works_under_accelerate(tmp_path):
    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=3), mlp()
    history = [weights_of(net)]
    model, optimizer = accelerator.prepare(net, record_weights(sgd(net), net, history))
    with GradLogger(tmp_path).attach(model):
        for _ in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model))
                optimizer.step()
                optimizer.zero_grad()
    assert_records(tmp_path, history, [0, 1])
