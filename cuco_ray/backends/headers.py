"""Which headers a source file may include."""

import posixpath
import re
from collections.abc import Mapping

from cuco_ray import parts
from cuco_ray.model.job import Job


def included(source: str, job: Job) -> dict[str, str]:
    """Those of the job's parts and of its workload's headers that `source` needs: include name to text."""
    return among(source, {**(job.parts or parts.installed()), **job.workload.headers})


def among(source: str, headers: Mapping[str, str]) -> dict[str, str]:
    """A build gets no others, so an include counts even in a comment, and one through a macro may be of any."""
    found: dict[str, str] = {}
    texts = [("", source)]
    for folder, text in texts:
        if re.search(r"^\s*#\s*include\s+\w", text, re.MULTILINE):
            return dict(headers)
        for written in re.findall(r'#\s*include\s*[<"]([^>"\n]+)', text):
            for name in map(posixpath.normpath, (written, posixpath.join(folder, written))):
                if name in headers and name not in found:
                    found[name] = headers[name]
                    texts.append((posixpath.dirname(name), found[name]))
    return found
