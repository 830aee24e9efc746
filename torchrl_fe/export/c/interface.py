"""The header of a C controller, and its public functions."""

import re
from pathlib import Path

from torchrl_fe.export.c.source import Source
from torchrl_fe.laws.controller import Controller
from torchrl_fe.version import __version__

SIGNATURE = "/* Written by torchrl_fe"
_FRAME_BYTES = 1024  # for the scalars, saved registers and alignment of the deepest chain of calls
_STATUSES = {
    "OK": "`action` is written",
    "NULL_POINTER": "an argument is NULL",
    "NOT_FINITE": "an input is NaN or infinite",
    "OUT_OF_TIME": "t is negative, or not below the horizon",
    "NONE_ALLOWED": "`allowed` is all zeros",
}
_ARGUMENTS = ("state", "t", "allowed", "proposed", "memory", "action")
_PLAIN = re.compile(
    rb"[\w !#%&'()*+,./:;<=>\[\]^{|}~-]"
)  # in every C character set, and in no escape or trigraph


class Interface:
    """Public names start with the name of the file."""

    def __init__(self, path: Path, controller: Controller, source: Source) -> None:
        self._header_name = path.with_suffix(".h").name
        if not re.fullmatch(r"[\w .+-]+", path.name):
            raise ValueError(
                f"{path.name!r} cannot be included in C; name it with letters, digits and underscores"
            )
        prefix = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
        self._prefix = prefix if prefix[0].isalpha() else f"policy_{prefix.lstrip('_')}"
        self._macro = self._prefix.upper()
        self._controller = controller
        self._source = source
        self._real = "float" if source.real.itemsize == 4 else "double"
        # A function that is inlined in two places may get its arrays twice.
        self.stack_bytes = 2 * source.local_bytes + _FRAME_BYTES

    def header(self) -> str:
        macro = self._macro
        lines = [
            f"{SIGNATURE} {__version__}. It keeps no state and uses no heap. Link with libm. */",
            f"#ifndef {macro}_CONTROLLER_H\n#define {macro}_CONTROLLER_H\n",
            *(f"#define {macro}_{name} {value} /* {meaning} */" for name, value, meaning in self._facts()),
            "\n/* What a call returns. After an error, `action` is left as it was. */",
            *(
                f"#define {macro}_{name} {code} /* {meaning} */"
                for code, (name, meaning) in enumerate(_STATUSES.items())
            ),
            '\n#ifdef __cplusplus\nextern "C" {\n#endif\n',
            *(f"/* {meaning} */\n{self._declared(name)};\n" for name, meaning in self._functions().items()),
            "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
        ]
        return "\n".join(lines)

    def code(self) -> str:
        includes = "".join(f"#include <{name}.h>\n" for name in ("math", "stddef", "stdint"))
        parts = [
            f'{SIGNATURE} {__version__}. */\n#include "{self._header_name}"\n\n{includes}',
            f"typedef {self._real} real;\n#define STATUS(name) {self._macro}_##name\n",
            self._source.text(),
        ]
        for name in self._functions():
            own = self._parameters(name)
            passed = ", ".join(each if each in own else "0" if each == "t" else "NULL" for each in _ARGUMENTS)
            status = (
                f"control({passed})"
                if name == "act"
                else f"proposed ? control({passed}) : STATUS(NULL_POINTER)"
            )
            forgets = "    if (status && memory)\n        memory[0] = 0; /* the history now has a gap */\n"
            body = f"    const int status = {status};\n{forgets * ('memory' in own)}    return status;\n"
            parts.append(f"{self._declared(name)}\n{{\n{body}}}\n")
        return "\n".join(parts)

    def _facts(self) -> list[tuple[str, object, str]]:
        controller = self._controller
        sizes = self._source.constants
        facts: list[tuple[str, object, str]] = [
            ("STATE_SIZE", sizes["OBSERVED"], "numbers in `state`"),
            ("ACTION_SIZE", sizes["NUMBERS"], "numbers in `action`"),
            ("TABLE_BYTES", self._source.table_bytes, "of const data"),
            ("STACK_BYTES", self.stack_bytes, "at most, besides what libm needs"),
        ]
        if controller.horizon is not None:
            facts.append(
                ("TIME_LIMIT", self._source.literal(sizes["HORIZON"]), "`t` runs from 0 to just below it")
            )
        if controller.takes_mask:
            facts.append(("ALLOWED_SIZE", sizes["CHOICES"], "flags in `allowed`, one for each listed action"))
        if controller.memory is not None:
            facts.append(
                ("MEMORY_SIZE", controller.memory.size, "numbers in `memory`; zero it before each episode")
            )
        if names := controller.labels["state_names"]:
            facts.append(("STATE_NAMES", _strings(names[: sizes["OBSERVED"]]), "in UTF-8"))
        if names := controller.labels["action_names"]:
            facts.append(("ACTION_NAMES", _strings(names), "the action is a place in these"))
        return facts

    def _functions(self) -> dict[str, str]:
        if not self._controller.takes_proposal:
            return {"act": "The action at a state."}
        return {
            "act": "The safest action at a state.",
            "filter": "The proposed action if it is safe, or else the safest.",
        }

    def _parameters(self, function: str) -> dict[str, str]:
        controller = self._controller
        real = self._real
        types = {
            "state": f"const {real} *",
            "t": controller.horizon is not None and f"{real} ",
            "allowed": controller.takes_mask and "const unsigned char *",
            "proposed": function == "filter" and f"const {real} *",
            "memory": controller.memory is not None and f"{real} *",
            "action": f"{real} *",
        }
        return {name: str(kind) for name, kind in types.items() if kind}

    def _declared(self, function: str) -> str:
        parameters = ", ".join(kind + name for name, kind in self._parameters(function).items())
        return f"int {self._prefix}_{function}({parameters})"


def _strings(names: list[str]) -> str:
    def spelled(byte: int) -> str:
        return chr(byte) if _PLAIN.fullmatch(bytes([byte])) else f"\\{byte:03o}"

    return (
        "{"
        + ", ".join('"' + "".join(map(spelled, name.encode(errors="replace"))) + '"' for name in names)
        + "}"
    )
