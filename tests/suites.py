"""Marks two selections of the tests: `pytest -p suites -m quick`, or `-m core`.

The first is for a first look at a change. The second runs on the oldest and the newest Python and PyTorch, with only
pytest, hypothesis, safetensors and llvmlite beside our dependencies. The modules that a selection does not name are not
imported.
"""

from pathlib import Path

import pytest

#: By module, the beginnings of the names of its tests.
CORE = {
    "test_custom_functions.py": ["test_a_", "test_training_under_torch_compile[aot_eager]"],
    "test_start_methods.py": ["test_the_default_method", "test_a_top_level", "test_a_pinned_recording"],
    "test_probe_faults.py": [
        "test_the_programs_own_exceptions",
        "test_a_recording_says_what_it_lacks",
        "test_a_pinned_run_says",
        "test_a_fault_while_torch_is_imported",
    ],
    "test_exits.py": ["test_nothing_is_printed_at_exit[record]", "test_a_checked_program"],
    "test_cases.py": ["test_case[tagger_vocab.py-1]", "test_case[gated_mixer.py-1]"],
    "test_sources.py": ["test_every_", "test_what_is_not_free"],
    "test_like_plain_python.py": ["test_the_program_sees", "test_a_traceback", "test_training_features"],
    "test_api.py": ["test_the_report_names_the_cause", "test_a_generator_in_a_loader", "test_it_leaves_the_process"],
    "test_plugin.py": ["test_the_marker", "test_snapshots"],
    "test_record.py": ["test_a_planted_fault"],
    "test_sbr.py": ["test_version_1"],
    "test_checkpoints.py": ["test_each_format"],
    "test_run.py": ["test_every_generator_in_every_child", "test_memory_switches", "test_listings_are_sorted"],
    "files/test_safety.py": [
        "test_files_are_restored",
        "test_checkpoints_written",
        "test_every_way_of_writing",
        "test_appends_that",
    ],
    "files/test_other_writers.py": ["test_of_two_writers", "test_a_database_that_only"],
    "files/test_daemons.py": ["test_a_task_is_guarded"],
    "kernels/test_programs.py": ["test_small_programs_and_every_kernel"],
    "kernels/test_shortcuts.py": ["test_lstm[deep", "test_adam"],
    "training/test_loader.py": ["test_orders_and_streams_never_change", "test_workers_make_no_difference"],
    "training/test_parallel.py": ["test_loss_gradients_and_buffers", "test_the_order_never_changes"],
    "training/test_saves.py": ["test_a_resumed_program", "test_the_sample_of_format_1"],
}
QUICK = {
    "test_cases.py": ["test_case[gated_mixer.py-1]", "test_case[replay_regressor.py-1]"],
    "test_cli.py": ["test_"],
    "test_config.py": ["test_"],
    "test_digest.py": ["test_"],
    "test_docs.py": ["test_the_readme", "test_users_meet", "test_the_commands"],
    "test_fingerprint.py": ["test_"],
    "test_masked_text.py": ["test_"],
    "test_checkpoints.py": ["test_each_format", "test_no_code"],
    "test_record.py": ["test_a_planted_fault"],
    "test_verify.py": ["test_a_run_that_agrees"],
    "test_sbr.py": ["test_"],
    "test_sources.py": ["test_every_"],
    "test_run.py": ["test_listings_are_sorted"],
    "test_plugin.py": ["test_the_marker"],
    "files/test_safety.py": ["test_files_are_restored", "test_every_way_of_writing"],
    "files/test_other_writers.py": ["test_of_two_writers"],
    "kernels/test_order.py": ["test_"],
    "training/test_loader.py": ["test_orders_and_streams_never_change"],
    "training/test_saves.py": ["test_the_sample_of_format_1"],
}


def modules(config):
    chosen = {"core": CORE, "quick": QUICK}[config.option.markexpr]
    return {Path(__file__).parent / module: beginnings for module, beginnings in chosen.items()}


def pytest_ignore_collect(collection_path, config):
    if collection_path.match("test_*.py") and collection_path not in modules(config):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for module, beginnings in modules(config).items():
        for beginning in beginnings:
            found = [item for item in items if item.path == module and item.name.startswith(beginning)]
            if not found and not config.option.file_or_dir:
                raise pytest.UsageError(f"the suite names {beginning}, but {module} has no such test")
            for item in found:
                if not item.get_closest_marker("sweep"):
                    item.add_marker(config.option.markexpr)
