"""The `check` command."""

from collections.abc import Sequence
from typing import Any

from robust_attention.cli.arguments import parse_arguments
from robust_attention.errors import UserError
from robust_attention.options import as_list

_USAGE = """usage: robust-attention check VARIANT [plugins=FILE] [attention.OPTION=VALUE ...]

Says whether a variant sees the future, its batch-mates or padding, has wrong gradients, overflows in half
precision, or breaks under torch.compile or activation checkpointing. VARIANT is a name, or a plug-in's file."""


def main(argv: Sequence[str]) -> None:
    given = parse_arguments(argv, _USAGE, ["attention"], {"plugins": []}, open_ended=True)
    wanted, plugins = given.pop("attention"), as_list(given.pop("plugins"))
    options = {key.removeprefix("attention."): value for key, value in given.items()}
    failed = [name for name in _variants(wanted, plugins) if not _passes(name, options)]
    if failed:
        raise UserError(f"{' and '.join(failed)} failed, as said above.")


def _variants(wanted: str, plugins: list[str]) -> list[str]:
    from robust_attention.attention import variant_class, variant_names
    from robust_attention.plugins.loading import load_plugins, named_plugins, plugin_of

    load_plugins(plugins)
    if not wanted.endswith(".py"):
        return [wanted]
    load_plugins(wanted)
    (file,) = named_plugins(wanted)
    names = [name for name in variant_names() if (plugin_of(variant_class(name)) or {}).get("file") == file.name]
    if not names:
        raise UserError(f'{file} registers no variant; put @register("my_variant") above its class.')
    return names


def _passes(name: str, options: dict[str, Any]) -> bool:
    from robust_attention.attention.checks import check_variant

    if "name" in options:
        raise UserError("The variant is named once, as the first word; leave attention.name out.")
    findings = check_variant(name, **options)
    print(name)
    for finding in findings:
        check, fault, remarks = finding
        if not finding.was_checked:
            print(f"  {check:16}{remarks[0][0].lower()}{remarks[0][1:]}")
            continue
        print(f"  {check:16}{f'FAILED  {fault}' if fault else 'ok'}")
        for remark in remarks:
            print(f"  {'':16}note    {remark}")
    return not any(finding.fault for finding in findings)
