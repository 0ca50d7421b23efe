# Rounds of three replies through a reply folder, with no knob trials between them: for ablations.py.
llm: {batch: 3}
search: {tuning_trials: 0}
judge: {finalists: 1}
