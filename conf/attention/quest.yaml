name: quest
