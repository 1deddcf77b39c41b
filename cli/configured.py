"""Commands whose options may also come from the environment, or else from the settings file."""

from typing import Any

from typer.core import TyperCommand

from ..protocol.errors import InvalidError

# These say what to do this once, rather than how things are to be.
_NO_SETTINGS = frozenset({"help", "as_json", "restore", "restore_from", "restore_etcd"})


class Configured(TyperCommand):
    """`tidings up` reads TIDINGS_UP_* and the file's `up:`, and `tidings node ...` likewise."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from ..runtime import config

        root = ctx if ctx.parent.parent is None else ctx.parent
        section, defaults = root.info_name, {}
        options = {option.name or "": option for option in self.params}
        for name, option in options.items():
            if name not in _NO_SETTINGS:
                option.envvar = f"TIDINGS_{section}_{name}".upper()
        siblings = getattr(root.command, "commands", {"": self}).values()
        known = {each.name for command in siblings for each in command.params} - _NO_SETTINGS
        for name, value in config.section(section).items():
            if name not in known:
                from ..runtime.config_file import unknown

                where = f"{config.settings_path()}, under `{section}`"
                raise InvalidError(f"{where}: {unknown(name, sorted(known))}")
            if name in options:
                texts = [value] if isinstance(value, str) else value
                defaults[name] = texts if options[name].multiple else ",".join(texts)
        ctx.default_map = defaults
        return super().parse_args(ctx, args)
