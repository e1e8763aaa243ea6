"""From a graph to a replay: place, schedule, allocate, bind."""
