"""The whole text of a finding, for at least one case of each code. UPDATE_SNAPSHOTS=1 rewrites them."""

import os
import re
from pathlib import Path

import pytest
from scripts import run_file

HERE = Path(__file__).parent
CASES = [
    "routing/recurrent_critic_backward_after_steps",
    "routing/relativistic_loss_reuses_real_score",
    "routing/shared_encoder_backward_per_loss",
    "routing/cloned_output_shares_graph",
    "routing/fused_step_between_retained_backwards",
    "errors/residual_add_after_relu",
    "errors/negative_queue_enqueue",
    "errors/prefetch_thread_refills_batch",
    "errors/gan_fake_not_detached",
    "errors/output_fed_back_as_input",
    "errors/error_rate_as_loss",
    "errors/loss_rewrapped_in_tensor",
    "errors/freeze_filter_matches_everything",
    "errors/input_detached_in_forward",
    "errors/grad_wrt_second_cast",
    "errors/cache_filled_in_inference_mode",
    "silent/actor_gradient_left_on_critic",
    "silent/kl_term_added_as_number",
    "silent/zero_grad_before_step",
    "silent/zero_grad_outside_critic_loop",
    "silent/hook_detaches_features",
    "silent/head_added_after_optimizer",
    "silent/loss_list_keeps_graphs",
    "silent/sqrt_of_zero_distance",
    "silent/term_over_an_empty_selection",
]


@pytest.mark.parametrize("case", CASES)
def test_message(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script, snapshot = tmp_path / "train.py", HERE / "messages" / f"{Path(case).name}.txt"
    script.write_text(re.sub(r" *#( @\w+)+", "", (HERE.parent / "cases" / f"{case}.py").read_text()))
    text = f"{run_file(script, {}).finding}\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text)
    assert text == snapshot.read_text()
