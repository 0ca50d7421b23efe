"""The user's PyTorch file and the modules beside it, as a subpackage of the export."""

import ast
from pathlib import PurePosixPath

from cuco_ray.export.call import module_name
from cuco_ray.model.function import Function


def files(function: Function, package: str) -> dict[str, str]:
    """Path within `package` to source."""
    sources = {f"{module_name(function.file)}.py": function.source} | function.modules
    own = {PurePosixPath(path).parts[0].removesuffix(".py") for path in sources}
    return {"__init__.py": ""} | {path: _with_own_imports(text, own, package) for path, text in sources.items()}


def _with_own_imports(source: str, own: set[str], package: str) -> str:
    """The application may have another module of the same name, such as `utils`."""

    class Rewrite(ast.NodeTransformer):
        changed = False

        def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
            if not node.level and node.module and node.module.partition(".")[0] in own:
                node.module, self.changed = f"{package}.{node.module}", True
            return node

        def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
            statements: list[ast.stmt] = []
            for alias in node.names:
                top = alias.name.partition(".")[0]
                if top not in own:
                    statements.append(ast.Import([alias]))
                    continue
                self.changed = True
                statements.append(ast.Import([ast.alias(f"{package}.{alias.name}", alias.asname or top)]))
                if not alias.asname and top != alias.name:
                    statements.append(ast.ImportFrom(package, [ast.alias(top)], 0))
            return statements

    rewrite = Rewrite()
    tree = rewrite.visit(ast.parse(source))
    return ast.unparse(tree) + "\n" if rewrite.changed else source
