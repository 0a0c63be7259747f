import ast
from collections import Counter
from pathlib import Path

import stgp


def test_there_is_one_class_of_each_name():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in Path(stgp.__file__).parent.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert len(names) > 50
    assert [name for name, count in names.items() if count > 1] == []
