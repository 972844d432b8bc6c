import urllib.request

from prometheus_client.parser import text_string_to_metric_families

HOSTILE = ["\x1b[2J\x1b]0;title\x07", '[bold]"x"[/]\n{0}%s\\', "奖励\u202e" * 20, "L" * 1000 + "end"]


def scrape(url):
    """Each metric's name, and its samples."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return {family.name + "_total" * (family.type == "counter"): family.samples for family in families}


def value(scraped, name, **labels):
    (found,) = [sample.value for sample in scraped[f"streamq_{name}"] if sample.labels == labels]
    return found
