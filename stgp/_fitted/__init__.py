"""One fitted object for each model: it trains, is stored and loaded, predicts, samples and scores."""
