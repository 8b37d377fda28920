"""The code that a finding prints, pasted over the line that it names, gives the gradients of the repaired case."""

import ast
import textwrap
from pathlib import Path

import pytest
import torch
from scripts import run_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

CASES = Path(__file__).parent.parent / "cases"

# The case, and the role of the line that the first help with code replaces; or the line's own text
REPAIRS = [
    ("errors/residual_add_after_relu", "write"),
    ("errors/masked_fill_after_softmax", "write"),
    ("errors/fill_diagonal_on_distances", "write"),
    ("errors/one_culprit_among_many_writes", "write"),
    ("errors/box_decode_assigns_into_sigmoid", "write"),
    ("errors/scale_through_slice_view", "saved"),
    ("errors/unsqueeze_changes_only_shape", "write"),
    ("errors/visited_mask_scatter", "write"),
    ("errors/threshold_through_detach", "write"),
    ("errors/token_ids_masked_as_labels", "saved"),
    ("errors/checkpoint_input_overwritten", "write"),
    ("errors/write_inside_reentrant_checkpoint", "write"),
    ("errors/jacobian_penalty_reuses_direction", "write"),
    ("errors/logger_rescales_deep_in_helpers", "write"),
    ("errors/forward_hook_ablates_units", "write"),
    ("errors/negative_queue_enqueue", "saved"),
    ("errors/prefetch_thread_refills_batch", "saved"),
    ("errors/gan_fake_not_detached", "fake_score = critic(fake)"),
    ("errors/output_fed_back_as_input", "estimate = refiner(noisy, estimate)"),
    ("errors/memory_bank_keeps_graph", "bank.push(keys)"),
    ("errors/features_precomputed_with_graph", "link"),
    ("errors/penalty_grad_frees_graph", "freed"),
    ("errors/function_frees_inner_graph", "freed"),
    ("errors/checkpoint_after_frozen_embedding", "cut"),
    ("errors/loss_rewrapped_in_tensor", "cut"),
    ("errors/q_values_read_through_data", "cut"),
    ("errors/tensor_built_from_loss_list", "cut"),
    ("errors/input_detached_in_forward", "cut"),
    ("errors/cache_filled_in_inference_mode", "raised"),
    ("routing/relativistic_loss_reuses_real_score", "link"),
    ("silent/balance_terms_copied_into_tensor", "cut"),
    ("silent/weight_penalty_from_data", "cut"),
    ("silent/hook_detaches_features", "cut"),
    ("silent/history_list_keeps_graphs", "holder"),
]


def gradients_at_steps(path):
    found = []

    def look(optimizer, *_):
        found.extend(p.grad.clone() for group in optimizer.param_groups for p in group["params"] if p.grad is not None)

    hook = register_optimizer_step_pre_hook(look)
    try:
        outcome = run_file(path, {})
    finally:
        hook.remove()
    assert (outcome.error, outcome.codes) == (None, [])
    assert found
    return found


def code_of(finding):
    return next(entry.partition("\n")[2] for entry in finding.help if "\n" in entry)


def pasted(source, line, code, *, keep=False):
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt) and node.lineno == line]
    lines, (statement,) = source.splitlines(), statements
    new = textwrap.indent(code, " " * statement.col_offset)
    return "\n".join([*lines[: statement.end_lineno if keep else line - 1], new, *lines[statement.end_lineno :]])


def line_of(finding, source, place):
    lines = [site.line for site in finding.sites if site.role == place]
    return lines[0] if lines else [line.strip() for line in source.splitlines()].index(place) + 1


def check(case, tmp_path, repair):
    path, script = CASES / f"{case}.py", tmp_path / "repaired.py"
    script.write_text(repair(run_file(path, {}).finding, path.read_text()))
    torch.testing.assert_close(gradients_at_steps(script), gradients_at_steps(CASES / f"{case}.fixed.py"))


@pytest.mark.parametrize(("case", "place"), REPAIRS)
def test_code_in_place_of_a_line(case, place, tmp_path):
    check(case, tmp_path, lambda finding, source: pasted(source, line_of(finding, source, place), code_of(finding)))


@pytest.mark.parametrize(
    ("case", "place"),
    [
        ("errors/hidden_state_carried_over", "freed"),
        ("silent/model_zero_grad_misses_prototypes", "step"),
        ("silent/zero_grad_outside_critic_loop", "step"),
        ("silent/actor_gradient_left_on_critic", "actor_opt.step()"),
        ("silent/head_added_after_optimizer", "attached"),
        ("silent/loss_weights_left_out", "built"),
    ],
)
def test_code_after_a_line(case, place, tmp_path):
    check(
        case,
        tmp_path,
        lambda finding, source: pasted(source, line_of(finding, source, place), code_of(finding), keep=True),
    )


@pytest.mark.parametrize(
    ("case", "role"), [("errors/prediction_cast_to_long", "cut"), ("silent/kl_term_added_as_number", "cut")]
)
def test_removing_a_line(case, role, tmp_path):
    def repair(finding, source):
        assert finding.help[0].endswith("remove that line")
        return pasted(source, line_of(finding, source, role), "pass")

    check(case, tmp_path, repair)


def test_building_a_module_without_inplace(tmp_path):
    def repair(finding, source):
        assert finding.help == ["build model.body.2 with inplace=False"]
        return source.replace("inplace=True", "inplace=False")

    check("errors/inplace_dropout_in_sequential", tmp_path, repair)


TWO_LOSSES = """
body, head = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), nn.Linear(3, 1)
body_opt = torch.optim.SGD(body.parameters(), lr=0.1)
features = body(torch.randn(4, 3))
body_loss, head_loss = features.square().mean(), head(features).square().mean()
wanted = {
    "head": torch.autograd.grad(head_loss, head.weight, retain_graph=True)[0],
    "both": torch.autograd.grad(head_loss + body_loss, body[0].weight, retain_graph=True)[0],
}
"""


def test_inputs_for_a_loss_that_follows_a_step(run):
    before = TWO_LOSSES + "body_loss.backward(retain_graph=True)\nbody_opt.step()\n"
    variables = run(before + code_of(run(before + "head_loss.backward()").finding)).variables
    torch.testing.assert_close(variables["head"].weight.grad, variables["wanted"]["head"])


def test_the_sum_of_losses_that_share_a_graph(run):
    variables = run(
        TWO_LOSSES + code_of(run(TWO_LOSSES + "body_loss.backward()\nhead_loss.backward()").finding)
    ).variables
    torch.testing.assert_close(variables["body"][0].weight.grad, variables["wanted"]["both"])


def test_retain_graph_really_leads_to_the_predicted_error(run):
    ending = "body_loss.backward()\nbody_opt.step()\nhead_loss.backward()"
    assert "body_opt.step() has changed body.2.weight" in run(TWO_LOSSES + ending).finding.notes[0]
    retained = run(TWO_LOSSES + ending.replace("()", "(retain_graph=True)", 1)).finding
    assert (retained.code, retained.parameters) == ("inplace-modified", ["body.2.weight"])


def test_no_error_is_predicted_where_the_stepped_weight_was_not_saved(run):
    source = TWO_LOSSES.replace("body.parameters()", "body[0].parameters()")
    ending = "body_loss.backward()\nbody_opt.step()\nhead_loss.backward()"
    assert run(source + ending).finding.notes == []
    assert run(source + ending.replace("()", "(retain_graph=True)", 1)).error is None


@pytest.mark.parametrize(
    ("line", "role", "right"),
    [
        ("h[0] = h[1] * h[2]", "write", "h = torch.stack([h[1] * h[2], h[1], h[2]])"),
        ("h[0] *= h[1]", "write", "h = torch.stack([h[0] * h[1], h[1], h[2]])"),
        ("h = h.exp()\nflat = h.view(-1)\nflat *= 2", "saved", "h = 2 * h.exp()"),
        ("h = torch.tensor(h.square().sum().item())", "cut", "h = h.square().sum()"),
    ],
)
def test_repairs_that_have_to_keep_the_meaning(run, line, role, right):
    def program(middle):
        return f"\nweight = torch.randn(3, requires_grad=True)\nh = 2 * weight\n{middle}\nh.sum().backward()"

    finding = run(program(line)).finding
    repaired = run(pasted(program(line), line_of(finding, "", role), code_of(finding)))
    assert repaired.error is None
    torch.testing.assert_close(repaired.variables["weight"].grad, run(program(right)).variables["weight"].grad)
