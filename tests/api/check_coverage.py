#!/usr/bin/env python3
"""Fails if the tests in this folder leave a public declaration unused.

Usage: check_coverage.py CLANG BUILD_DIR
"""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
OTHERS = {"FieldDecl", "EnumConstantDecl", "TypeAliasDecl", "VarDecl"}
SCOPES = {"NamespaceDecl", "CXXRecordDecl", "EnumDecl"}


def flags_of(build_dir: Path) -> list[str]:
    commands = json.loads((build_dir / "compile_commands.json").read_text())
    words = next(shlex.split(entry["command"]) for entry in commands if Path(entry["file"]).parent == FOLDER)
    pairs = zip(["", *words], words, strict=False)
    return [word for last, word in pairs if word.startswith(("-I", "-D", "-isystem")) or last == "-isystem"]


def namespaces_in(clang: str, flags: list[str]) -> Iterator[dict]:
    """Clang's AST of each block of namespace backreel, with all the tests as one file."""
    folders = [Path(flag[2:], "backreel") for flag in flags if flag.startswith("-I")]
    files = [path for folder in folders for path in folder.glob("*.h")] + list(FOLDER.glob("*_test.cpp"))
    dump = ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=backreel"]
    command = [clang, "-std=c++20", "-w", "-fsyntax-only", *flags, *dump, "-xc++", "-"]
    source = "".join(f'#include "{path}"\n' for path in files)
    text = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
    decoder, position = json.JSONDecoder(), 0
    while (position := text.find("{", position)) >= 0:
        tree, position = decoder.raw_decode(text, position)
        yield tree


def is_used(node: dict) -> bool:
    return node.get("isUsed", False) or node.get("isReferenced", False)


def declarations_in(scope: dict, prefix: str) -> Iterator[tuple[str, bool]]:
    """Yields each public declaration, and whether it is used."""
    is_public = scope.get("tagUsed") != "class"
    for node in scope.get("inner", []):
        kind, name = node["kind"], f"{prefix}::{node.get('name')}"
        if kind == "AccessSpecDecl":
            is_public = node["access"] == "public"
        if not is_public or node.get("isImplicit") or name.endswith(("::detail", "::testing")):
            continue
        if kind in SCOPES:
            yield from declarations_in(node, name)
        elif kind.endswith("TemplateDecl"):
            forms = [form for form in node["inner"] if form["kind"] in FUNCTIONS]
            # A member that is defined outside its class has been seen inside.
            if forms and not forms[0].get("explicitlyDeleted") and "previousDecl" not in node:
                yield f"{name} {forms[0]['type']['qualType']}", any(map(is_used, forms))
        elif kind in FUNCTIONS | OTHERS and not (
            node.get("explicitlyDeleted") or node.get("explicitlyDefaulted")
        ):
            yield f"{name} {node['type']['qualType']}", is_used(node)


def main() -> int:
    clang, build_dir = sys.argv[1:]
    trees = [
        tree for tree in namespaces_in(clang, flags_of(Path(build_dir))) if tree.get("name") == "backreel"
    ]
    declarations = [found for tree in trees for found in declarations_in(tree, "backreel")]
    # Clang does not mark a field as used if only a designated initializer names it.
    tests = "".join(path.read_text() for path in FOLDER.glob("*_test.cpp"))
    designated = set(re.findall(r"\.(\w+) = ", tests))
    unused = [
        name for name, used in declarations if not used and name.split()[0].split("::")[-1] not in designated
    ]
    for name in unused:
        print(f"no test in {FOLDER.name}/ uses {name}")
    print(f"{len(declarations) - len(unused)} of {len(declarations)} public declarations are used")
    return 1 if unused or not declarations else 0


if __name__ == "__main__":
    sys.exit(main())
