"""probe-resume tasks"""

import json
import sys
from dataclasses import asdict
from typing import Any

from probe_resume.pipeline.batch.options import PlanOptions
from probe_resume.pipeline.cli import options
from probe_resume.pipeline.cli.ending import show_plan
from probe_resume.pipeline.core.text import visible
from probe_resume.pipeline.tasks.selection import TaskOptions

_FOR_A_PLAN = ("dry_run", "backend", "cache", "base_image", "max_image_gb")


@options.with_flags(PlanOptions, only=[*TaskOptions.model_fields, *_FOR_A_PLAN])
def tasks(source: options.Tasks, as_json: options.Json = False, **flags: Any) -> None:
    """List a task set, without its answers."""
    from probe_resume.pipeline.tasks.listing import listing, tally
    from probe_resume.pipeline.tasks.load import list_tasks, missing_scripts

    chosen = PlanOptions.gather(flags)
    loaded = list_tasks(source, chosen)
    rows = [listing(each) for each in loaded]
    if chosen.dry_run:
        from probe_resume.pipeline.batch.survey import plan_of

        plan = plan_of(loaded, chosen.sandbox)
        if as_json:
            print(json.dumps(asdict(plan)))
        else:
            show_plan(plan)
    elif as_json:
        print("\n".join(json.dumps(row.model_dump()) for row in rows))
    else:
        id_width = min(60, max(len(row.instance_id) for row in rows))
        tier_width = min(20, max(len(row.tier) for row in rows))
        for row in rows:
            about = f"excluded. {row.excluded.evidence}" if row.excluded else row.environment
            print(visible(f"{row.instance_id:{id_width}}  {row.tier:{tier_width}}  {about}"))
        print(visible(tally(row.tier for row in rows)))
    if problem := missing_scripts(loaded):
        print(visible(f"Note: {problem}"), file=sys.stderr)
