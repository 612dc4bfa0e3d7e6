"""From this folder: python ../main.py study --config=my_study.py --workdir=../runs/friction"""


def get_config():
    rule = {"config": "tim:tiny", "model.step": "my_rule:Momentum"}
    variants = {f"friction {x}": rule | {"model.options": {"friction": x}} for x in (0.2, 1.0)}
    return {"variants": variants, "seeds": (1, 2)}
