method: none # one token for each request and step
